"""Makes a transformers model attend by a `FlatRow`, for one call and its backward pass.

transformers asks a registered function for each kind of layer's mask, and hands that to the registered attention. Our
"mask" is the row and the layer's window. So the window is the one that the model's own attention would be held to.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from lm_datamodule.integrations.models import replaced
from lm_datamodule.integrations.runs import FlatRow

_NAME = "lm_datamodule"
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class FlatCall:
    """One call of a model on a row, and what its layers were seen to do."""

    def __init__(self, row: FlatRow) -> None:
        self.row = row
        self.dtype: torch.dtype | None = None
        self.layers: set[torch.nn.Module] = set()
        self.unsupported: set[str] = set()
        """What the layers asked for and did not get. An exception would leave FSDP in the middle of a pass."""

    @contextlib.contextmanager
    def attending(self, model: Any) -> Iterator[None]:
        _register()
        ours = {"_attn_implementation_internal": _NAME, "_flat_call": self}
        with replaced(model.config, **ours), replaced(model.config.get_text_config(), **ours):
            yield

    def note(self, layer: torch.nn.Module, dtype: torch.dtype, options: dict[str, Any]) -> None:
        self.layers.add(layer)
        self.dtype = dtype
        self.unsupported |= {
            name
            for name, option in options.items()
            if (isinstance(option, torch.Tensor) and name not in _HARMLESS_TENSORS) or (name == "softcap" and option)
        }

    def hook_layers(self) -> None:
        """Gradient checkpointing calls the layers again after `attending` has ended. These hooks act only then."""
        for layer in self.layers:
            if _before_layer not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_before_layer, with_kwargs=True)
                layer.register_forward_hook(_after_layer, always_call=True)


class _Mask:
    def __init__(self, call: FlatCall, window: int | None) -> None:
        self.call, self.window = call, window

    def __getitem__(self, slices: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 slices its masks even where it keeps all of them."""
        if not all(isinstance(part, slice) and not part.start and part.stop is None for part in slices):
            raise TypeError("it reads its mask")
        return self


@functools.cache
def _register() -> None:
    import transformers

    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)


def _mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap or local_size not in (None, getattr(config, "sliding_window", None)):
        config._flat_call.unsupported.add("a mask of its own")
    return _Mask(config._flat_call, local_size)


def _attention(
    layer: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _Mask,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, positions, size], and returns [1, positions, heads, size]."""
    call = attention_mask.call
    if not torch.compiler.is_compiling():  # the probe never is, and gradient checkpointing compiles no side effects
        call.note(layer, value.dtype, options)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return call.row.attend(query, key, value, attention_mask.window, scaling, dropout)[None], None


def _before_layer(layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    is_flat = any(isinstance(value, _Mask) for value in (*arguments, *options.values()))
    if is_flat and layer.config._attn_implementation != _NAME:
        layer._own_attention = layer.config._attn_implementation
        layer.config._attn_implementation_internal = _NAME


def _after_layer(layer: Any, *_: Any) -> None:
    if hasattr(layer, "_own_attention"):
        layer.config._attn_implementation_internal = layer._own_attention
        del layer._own_attention
