"""Whether a transformers model keeps the documents of a packed row apart."""

import contextlib
import inspect
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.loading.batches import BatchSpec, batches_of
from lm_datamodule.loading.blocks import BlockRequest
from lm_datamodule.rows.block import Block

_DOCUMENT_TOKENS, _TRIALS = 8, 6
_ROUNDING = 1e-5  # of the largest output
_ADVICE = (
    "Set pack=False and isolate_documents=False (trim_padding=True still saves most padding), or keep the documents "
    'apart in your own code, from the document_ids of "dict" batches.'
)


def check_isolation(model: torch.nn.Module, batch_size: int = 1) -> None:
    """Raise a ConfigError if packed or isolated "hf" batches would let documents see each other in `model`.

    `model` is a transformers model or holds some, on the device and in the precision that it will train in. Each one
    runs on a few tokens, with no gradients. Some kernels keep documents apart only at a `batch_size` of 1.
    """
    found = list(_language_models(model))
    for inner in [inner for inner in found if inner.can_generate()] or found:
        with _undisturbed(inner):
            leaks = _leaks(inner, min(batch_size, 2))
        if leaks:
            raise ConfigError(
                f"{type(inner).__name__} lets the documents of a packed row see each other, so it would learn from "
                f"contexts that do not exist. {_ADVICE}"
            )


def _language_models(module: Any) -> Iterator[Any]:
    """The outermost transformers models that take token ids and have no separate encoder."""
    if "transformers.modeling_utils" not in sys.modules:
        return
    unwrapped = getattr(module, "_fsdp_wrapped_module", module)  # FSDP's wrapper must be the one that is called
    if not isinstance(unwrapped, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        for child in module.children():
            yield from _language_models(child)
    elif module.main_input_name == "input_ids" and not getattr(module.config, "is_encoder_decoder", False):
        yield module


@contextlib.contextmanager
def _undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and nothing compiled for the probe's shapes."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _leaks(model: Any, rows: int) -> bool:
    """Does a document's output change with the document before it, by more than rounding explains?

    Most models give the very same output. A mixture of experts rounds differently in other company, and that noise is
    measured where nothing can leak: by moving a row within its batch.
    """
    rng, ids = np.random.default_rng(0), model.config.get_text_config().vocab_size // 2

    def draw(documents: int) -> Array:
        return rng.integers(0, ids + 1, (documents, _DOCUMENT_TOKENS))

    second = draw(1)
    least_change, most_noise = math.inf, 0.0
    for _ in range(_TRIALS):
        one, other = (_run(model, _packed(np.vstack([draw(1), second]), rows))[:, _DOCUMENT_TOKENS:] for _ in range(2))
        least_change = min(least_change, _difference(one, other))
        if least_change > _ROUNDING:
            on_top, below = (
                _run(model, {"input_ids": torch.from_numpy(np.vstack(batch)), "use_cache": False})
                for batch in ([second, draw(1)], [draw(1), second])
            )
            most_noise = max(most_noise, _difference(on_top[0], below[1]))
        if least_change <= _ROUNDING + 4 * most_noise:
            return False
    return True


def _difference(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).abs().max() / one.abs().max().clamp(min=1e-30))


def _packed(documents: Array, rows: int) -> dict[str, Any]:
    """An "hf" batch without its targets, in which each row holds these two documents."""
    block = Block(np.tile(np.append(documents, 0), (rows, 1)))
    block.number_documents(np.arange(rows) * documents.size + _DOCUMENT_TOKENS)
    (batch,) = batches_of(
        BlockRequest(np.arange(rows)), block, rows, BatchSpec("hf", padded=False, trim=False, pin=False)
    )
    return {key: value for key, value in batch.items() if key not in ("labels", "shift_labels", "num_items_in_batch")}


def _run(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    """The logits or hidden states, from the keys of the batch that the model takes."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    inputs = {
        key: value.to(model.device) if isinstance(value, torch.Tensor) else value
        for key, value in batch.items()
        if takes_any or key in parameters
    }
    try:
        return model(**inputs)[0].float()  # type: ignore[no-any-return]
    except Exception as error:  # a model may raise anything
        raise ConfigError(f"{type(model).__name__} cannot take a packed batch ({error!r}). {_ADVICE}") from error
