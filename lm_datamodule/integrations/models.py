"""The transformers models inside a user's module, and how to call them as training does."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from lm_datamodule.rows.block import IGNORE

T = TypeVar("T")


class LanguageModel(NamedTuple):
    """A transformers model that takes token ids."""

    outer: Any
    """What training calls: the model, or the wrappers of PEFT and FSDP around it."""
    inner: Any
    sharded_parent: Any = None
    """A module of the user's further out, which FSDP has made the owner of its weights."""

    @property
    def name(self) -> str:
        return type(self.inner).__name__ + (" with its PEFT adapter" if self.adapter else "")

    @property
    def adapter(self) -> str | None:
        return str(self.outer.active_adapter) if _is_peft(_unwrapped(self.outer)) else None

    @property
    def layer_kinds(self) -> set[str]:
        return set(getattr(self.inner.config.get_text_config(), "layer_types", None) or ())

    def with_weights(self, function: Callable[[], T]) -> T:
        """Call `function` while the weights are gathered."""
        if self.sharded_parent is None:
            return function()
        results = []
        with replaced(_unwrapped(self.sharded_parent), forward=lambda _: results.append(function())):
            self.sharded_parent(None)
        return results[0]

    def inputs_of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of the batch that the model takes, on its device."""
        parameters, device = inspect.signature(self.inner.forward).parameters, self.inner.device
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {
            key: value.to(device) if isinstance(value, torch.Tensor) else value
            for key, value in batch.items()
            if takes_any or key in parameters
        }


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object these attributes for a while."""
    attributes = vars(owner)
    earlier = {name: attributes[name] for name in attributes.keys() & values}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values.keys() - earlier:
            del attributes[name]
        attributes.update(earlier)


def language_models(module: Any, sharded_parent: Any = None) -> Iterator[LanguageModel]:
    """The outermost ones."""
    unwrapped = _unwrapped(module)
    if _is_a(unwrapped, "transformers.modeling_utils", "PreTrainedModel") or _is_peft(unwrapped):
        inner = next(part for part in module.modules() if _is_a(part, "transformers.modeling_utils", "PreTrainedModel"))
        yield from [LanguageModel(module, inner, sharded_parent)] if inner.main_input_name == "input_ids" else []
    elif "transformers.modeling_utils" in sys.modules:
        is_sharded = unwrapped is not module or _is_a(module, "torch.distributed.fsdp", "FSDPModule")
        for child in unwrapped.children():
            yield from language_models(child, module if is_sharded and sharded_parent is None else sharded_parent)


def fit_targets_to_prompt_tuning(module: Any) -> list[RemovableHandle]:
    """PEFT puts its virtual tokens before the inputs and `labels`, but not before `shift_labels`. These hooks do."""
    tuned = (model for model in language_models(module) if _is_peft(_unwrapped(model.outer)))
    return [
        model.inner.register_forward_pre_hook(_with_longer_targets, with_kwargs=True)
        for model in tuned
        if any(config.is_prompt_learning for config in model.outer.peft_config.values())
    ]


def _with_longer_targets(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    labels, targets = options.get("labels"), options.get("shift_labels")
    if labels is None or targets is None:
        return arguments, options
    longer = torch.nn.functional.pad(targets, (labels.shape[1] - targets.shape[1], 0), value=IGNORE)
    return arguments, options | {"shift_labels": longer}


def _unwrapped(module: Any) -> Any:
    """Without the wrapper of FSDP 1, which passes on every attribute."""
    return module._modules.get("_fsdp_wrapped_module", module)


def _is_peft(module: Any) -> bool:
    """Around a transformers model: PEFT can also wrap any other."""
    is_adapter = _is_a(module, "peft", "PeftModel") or _is_a(module, "peft", "PeftMixedModel")
    return is_adapter and any(
        _is_a(part, "transformers.modeling_utils", "PreTrainedModel") for part in module.modules()
    )


def _is_a(module: Any, library: str, kind: str) -> bool:
    """A library that has not been imported has made no objects."""
    return isinstance(module, getattr(sys.modules.get(library), kind, ()))
