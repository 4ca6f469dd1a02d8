"""The loss of each target of a batch under a transformers model, with the least work."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, overload

import torch

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.integrations.abilities import Abilities, abilities_of, auxiliary_loss, flat_inputs
from lm_datamodule.integrations.attention import attention_ends
from lm_datamodule.integrations.flat_attention import FlatCall
from lm_datamodule.integrations.head import at_positions, call_with_tiled_head, logit_losses
from lm_datamodule.integrations.isolation import UNPACKING_ADVICE, check_models, main_models
from lm_datamodule.integrations.models import LanguageModel
from lm_datamodule.integrations.runs import FlatRow
from lm_datamodule.loading.batches import kernel_keys
from lm_datamodule.rows.block import IGNORE


class _Call(NamedTuple):
    inputs: dict[str, Any]
    is_scored: torch.Tensor
    """Which of the inputs get logits."""
    attention: contextlib.AbstractContextManager[None]


@overload
def target_losses(
    model: torch.nn.Module, batch: Mapping[str, Any], *, auxiliary: Literal[False] = False
) -> torch.Tensor: ...
@overload
def target_losses(
    model: torch.nn.Module, batch: Mapping[str, Any], *, auxiliary: Literal[True]
) -> tuple[torch.Tensor, torch.Tensor]: ...
@torch.compiler.disable  # type: ignore[untyped-decorator]
def target_losses(model: torch.nn.Module, batch: Mapping[str, Any], *, auxiliary: bool = False) -> Any:
    """Return each target's loss, as if its example had run alone: [B, T] in float32, and 0 where there is no target.

    `model` is a transformers causal model in all its wrappers, and `batch` is a "dict" or "hf" batch. With `auxiliary`,
    also return the weighted loss that balances a mixture of experts, or 0, to be added to the mean of the others.
    """
    targets, found = _targets_of(batch), _only_model(model)
    abilities = abilities_of(model, found)
    is_target = targets != IGNORE
    is_scored = is_target.to("cpu", copy=True)
    is_scored[0, 0] |= ~is_scored.any()  # every rank must run the model, even on filler
    if abilities.why_not_flat:
        _refuse_what_would_be_wrong(model, found, abilities, batch)
        call = _whole_call(batch, is_scored)
    else:
        call = _flat_call(found, batch, is_scored)
    inputs = found.inputs_of(call.inputs | {"return_dict": True})
    places = is_scored.flatten().nonzero()[:, 0].to(targets.device)
    positions = call.is_scored.flatten().nonzero()[:, 0].to(found.inner.device)
    scored, width = targets.flatten()[places].clamp(min=0), call.is_scored.shape[1]
    with call.attention:
        if abilities.has_plain_head:
            losses, outputs = call_with_tiled_head(lambda: model(**inputs), found.inner, width, positions, scored)
        else:
            outputs = model(**inputs)
            losses = logit_losses(at_positions(outputs.logits, width, positions), scored)
    losses = torch.zeros_like(targets, dtype=torch.float32).put(places, losses.to(targets.device)).where(is_target, 0)

    extra = auxiliary_loss(found, outputs)
    if losses.requires_grad:
        _warn_of_lost_terms(found, abilities, drops_auxiliary=extra is not None and not auxiliary)
    return (losses, losses.new_zeros(()) if extra is None else extra.to(losses)) if auxiliary else losses


def has_plain_loss(module: torch.nn.Module) -> bool:
    """Whether `module(**batch).loss` is known to be the mean of `target_losses`, and the auxiliary loss."""
    found = main_models(module)
    if len(found) != 1 or found[0].outer is not module or found[0].inner.get_output_embeddings() is None:
        return False
    # Another's `forward` may read keys of the batch that the probe does not have, such as carried columns.
    is_stock = type(found[0].inner).forward.__module__.startswith("transformers.")
    return is_stock and abilities_of(module, found[0]).has_plain_loss


def _targets_of(batch: Mapping[str, Any]) -> torch.Tensor:
    if not isinstance(batch, Mapping) or not batch.keys() & {"targets", "shift_labels"}:
        raise ConfigError('target_losses() takes a whole "dict" or "hf" batch, with its targets or shift_labels.')
    targets: torch.Tensor = batch["targets" if "targets" in batch else "shift_labels"]
    return targets


def _only_model(module: torch.nn.Module) -> LanguageModel:
    found = main_models(module)
    if len(found) != 1:
        raise ConfigError(
            f"target_losses() takes one transformers model, and {type(module).__name__} holds {len(found)}. For a "
            "model of your own, see sdpa_mask and flex_mask."
        )
    return found[0]


def _flat_call(model: LanguageModel, batch: Mapping[str, Any], is_scored: torch.Tensor) -> _Call:
    """One row of the positions that some target sees, which leaves out all padding."""
    ids = batch["input_ids"].cpu()
    targets_before = torch.nn.functional.pad(is_scored.cumsum(1), (1, 0))
    is_seen = targets_before.gather(1, attention_ends(batch).cpu()) > targets_before[:, :-1]
    depths = batch.get("position_ids", torch.arange(ids.shape[1])).cpu().expand_as(ids)[is_seen]
    call = FlatCall(FlatRow(depths.numpy(), model.inner.device))
    return _Call(flat_inputs(ids[is_seen][None], depths[None]), is_scored[is_seen][None], call.attending(model.inner))


def _whole_call(batch: Mapping[str, Any], is_scored: torch.Tensor) -> _Call:
    """The inputs of an "hf" batch."""
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if "position_ids" in batch:
        keys = kernel_keys([batch["position_ids"].cpu().numpy()])
        inputs |= {"position_ids": batch["position_ids"]} | {key: next(iter(keys[key])) for key in keys}
    else:  # padding comes last, where no target sees it, but prompt tuning needs a mask to lengthen
        inputs["attention_mask"] = torch.ones_like(batch["input_ids"])
    return _Call(inputs, is_scored, contextlib.nullcontext())


def _refuse_what_would_be_wrong(
    module: torch.nn.Module, model: LanguageModel, abilities: Abilities, batch: Mapping[str, Any]
) -> None:
    if "attention_ends" in batch:
        raise ConfigError(
            f"{model.name} cannot take the trees of share_prefixes=True: {abilities.why_not_flat}. Set "
            'share_prefixes=False. For chats, history="kept" saves about as much work.'
        )
    if "position_ids" not in batch:
        return
    rows, width = batch["input_ids"].shape
    if min(2, rows) > abilities.packed_rows:
        check_models(module, packed_rows=min(2, rows), has_loss_of_its_own=False)
        abilities.packed_rows = min(2, rows)
    # Llama 4 scales its queries by their place in the row, once that reaches `floor_scale`.
    if width >= getattr(model.inner.config.get_text_config(), "floor_scale", math.inf):
        raise ConfigError(
            f"{model.name} would give the documents of a packed row of {width} other positions than they have alone. "
            + UNPACKING_ADVICE
        )


def _warn_of_lost_terms(model: LanguageModel, abilities: Abilities, drops_auxiliary: bool) -> None:
    if drops_auxiliary:
        warnings.warn(
            f"{model.name} has an auxiliary loss that balances its experts, and it is left out. Call "
            "target_losses(model, batch, auxiliary=True), and add the second result to your loss.",
            stacklevel=4,
        )
    if not abilities.has_plain_loss:
        warnings.warn(
            f"{model.name}'s own loss is not only the cross-entropy that target_losses() gives. To train on all of it, "
            'use batch_format="hf" and model(**batch).loss.',
            stacklevel=4,
        )
