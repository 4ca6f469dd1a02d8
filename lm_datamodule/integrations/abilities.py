"""Which of the short cuts of `target_losses` a model allows, found by trying each on a few tokens."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.integrations.flat_attention import FlatCall
from lm_datamodule.integrations.head import final_logits
from lm_datamodule.integrations.isolation import (
    DOCUMENT_TOKENS,
    check_models,
    counts_from_zero,
    depends_on_others,
    difference,
    undisturbed,
)
from lm_datamodule.integrations.models import LanguageModel, replaced
from lm_datamodule.integrations.runs import FlatRow
from lm_datamodule.rows.block import IGNORE

_log = logging.getLogger("lm_datamodule")
_PROMPT_TOKENS = 3
_LARGE_LOGIT = 96.0  # exact in every precision, and beyond any soft cap


@dataclass
class Abilities:
    why_not_flat: str | None
    """Why the model must use its own attention, if it must."""
    has_plain_head: bool
    """Its logits are `final_logits` of its head's output."""
    has_plain_loss: bool
    """Its own loss is the cross-entropy and `auxiliary_loss`, and nothing more."""
    packed_rows: int = 0
    """Its own attention has been seen to keep documents apart in a batch of so many rows."""


_FOUND: WeakKeyDictionary[torch.nn.Module, dict[tuple[Any, ...], Abilities]] = WeakKeyDictionary()


def abilities_of(module: torch.nn.Module, model: LanguageModel) -> Abilities:
    """`module` is `model` with all its wrappers. It is probed once for each adapter, device and autocast."""
    device = model.inner.device
    precision = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    # The dtype is no part of this, since FSDP shows a different one on each side of a pass.
    setting = (model.adapter, device, precision)
    found = _FOUND.setdefault(model.inner, {})
    if setting not in found:
        check_models(module, packed_rows=0, has_loss_of_its_own=False)
        with undisturbed(model.outer), warnings.catch_warnings(action="ignore"):
            abilities = found[setting] = model.with_weights(partial(_probe, model))
        if abilities.why_not_flat:
            _log.warning("%s keeps its own attention, on whole batches: %s.", model.name, abilities.why_not_flat)
    return found[setting]


def flat_inputs(ids: torch.Tensor, depths: torch.Tensor) -> dict[str, Any]:
    """Without the mask of ones, transformers would search the positions for packed documents."""
    return {"input_ids": ids, "position_ids": depths, "attention_mask": torch.ones_like(ids), "use_cache": False}


def auxiliary_loss(model: LanguageModel, outputs: Any) -> torch.Tensor | None:
    """What a mixture of experts adds to its own loss to balance its router."""
    loss, weight = getattr(outputs, "aux_loss", None), getattr(model.inner, "router_aux_loss_coef", None)
    weight = getattr(model.inner.config.get_text_config(), "router_aux_loss_coef", 0) if weight is None else weight
    return weight * loss if weight and isinstance(loss, torch.Tensor) else None


def _probe(model: LanguageModel) -> Abilities:
    if model.inner.get_output_embeddings() is None:
        raise ConfigError(f"{model.name} has no head that predicts tokens. Load it with AutoModelForCausalLM.")
    try:
        why_not_flat = (
            _why_not_flat(model) if _passes(counts_from_zero, model) else "it does not count positions from 0"
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model may raise anything
        why_not_flat = f"it cannot take another attention ({error!r})"
    return Abilities(why_not_flat, _passes(_has_plain_head, model), _passes(_has_plain_loss, model))


def _passes(check: Callable[[LanguageModel], bool], model: LanguageModel) -> bool:
    try:
        return check(model)
    except (TypeError, ValueError, RuntimeError):
        return False


def _why_not_flat(model: LanguageModel) -> str | None:
    if others := model.layer_kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of {', '.join(sorted(others))}"
    prompt, branch = np.split(_some_tokens(model, _PROMPT_TOKENS + DOCUMENT_TOKENS), [_PROMPT_TOKENS], 1)
    as_a_branch = partial(_as_a_branch, model, prompt)
    found, call = as_a_branch(branch, branch[:, ::-1])
    if not call.layers:
        return "it takes no other attention"
    if call.unsupported:
        return f"its attention takes {', '.join(sorted(call.unsupported))}"
    # These two are exact, since rounding could hide a small error from the comparison after them.
    if depends_on_others(model, lambda kept, other: as_a_branch(kept, other)[0]):
        return "its tokens see each other outside of attention"
    if found.equal(as_a_branch(branch, branch[:, ::-1], stride=2)[0]):
        return "it does not read position_ids"
    alone = _outputs(model, np.hstack([prompt, branch])).logits[:, -DOCUMENT_TOKENS:].float()
    typical_error = (found - alone).norm(dim=2).div(alone.norm(dim=2).clamp(min=1e-30)).median()
    if not typical_error <= (0.01 if call.dtype == torch.float32 else 0.25):
        return "another attention changes its outputs"
    call.hook_layers()
    return None


def _as_a_branch(
    model: LanguageModel, prompt: Array, branch: Array, other: Array, stride: int = 1
) -> tuple[torch.Tensor, FlatCall]:
    """The logits of `branch` below `prompt`, where `other` is both the document and the branch before it."""
    parts = [(other, 0), (prompt, 0), (other, prompt.size), (branch, prompt.size)]
    ids = torch.tensor(np.hstack([tokens for tokens, _ in parts]))
    depths = np.concatenate([depth + np.arange(tokens.size) for tokens, depth in parts])
    call = FlatCall(FlatRow(depths, model.inner.device))
    with call.attending(model.inner):
        outputs = model.outer(**model.inputs_of(flat_inputs(ids, torch.tensor(stride * depths[None]))))
    return outputs.logits[:, -branch.size :].float(), call


def _has_plain_head(model: LanguageModel) -> bool:
    head = model.inner.get_output_embeddings()
    forward, given = head.forward, []

    def large(hidden: torch.Tensor) -> torch.Tensor:
        given.append(torch.full_like(forward(hidden), _LARGE_LOGIT))
        return given[-1].clone()

    with replaced(head, forward=large):
        logits = _outputs(model, _some_tokens(model, DOCUMENT_TOKENS)).logits
    if len(given) != 1 or given[0].shape != logits.shape or logits.ndim != 3:
        return False
    expected = final_logits(given[0], model.inner.config.get_text_config())
    return difference(logits.float(), expected.float()) < 0.01


def _has_plain_loss(model: LanguageModel) -> bool:
    ids = _some_tokens(model, DOCUMENT_TOKENS)
    labels = torch.tensor(ids)
    labels[:, 0] = IGNORE  # which would be the target of prompt tuning's last position
    outputs = _outputs(model, ids, labels=labels)
    logits = outputs.logits[0, -DOCUMENT_TOKENS:-1].float()
    expected = cross_entropy(logits, labels[0, 1:].to(logits.device)) + (auxiliary_loss(model, outputs) or 0)
    is_rounded = bool(outputs.loss == outputs.loss.bfloat16() or outputs.loss == outputs.loss.half())
    return difference(expected, outputs.loss.float()) < (0.01 if is_rounded else 1e-5)


def _some_tokens(model: LanguageModel, count: int) -> Array:
    return np.random.default_rng(1).integers(0, model.inner.config.get_text_config().vocab_size // 2 + 1, (1, count))


def _outputs(model: LanguageModel, ids: Array, **more: Any) -> Any:
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.ones(ids.shape, dtype=torch.int64)}
    return model.outer(**model.inputs_of(inputs | {"use_cache": False, "return_dict": True} | more))
