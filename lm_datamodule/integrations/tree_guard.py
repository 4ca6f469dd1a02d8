"""Stops a transformers model that is given trees as if they were packed documents, which it would take in silence."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.integrations.models import language_models


def guard_against_unmasked_trees(module: Any) -> list[RemovableHandle]:
    """The hooks are on each model's body, since PEFT and users' own heads pass by the model itself."""
    bodies = (model.inner.base_model for model in language_models(module))
    return [body.register_forward_pre_hook(_refuse_unmasked_trees, with_kwargs=True) for body in bodies]


def _refuse_unmasked_trees(body: Any, _: Any, options: dict[str, Any]) -> None:
    depths, mask = options.get("position_ids"), options.get("attention_mask")
    has_full_mask = mask is not None and not (isinstance(mask, torch.Tensor) and mask.ndim == 2)
    if depths is None or has_full_mask or hasattr(body.config, "_flat_call"):
        return
    # A document goes back to 0, and the padding of `generate` to 0 or 1. Only a branch goes back to more.
    if ((depths.diff() < 1) & (depths[..., 1:] > 1)).any():
        raise ConfigError(
            f"{type(body).__name__} was called on the trees of share_prefixes=True with no mask for them, so its "
            "tokens would see the wrong contexts. Call target_losses(model, batch), or also pass "
            "attention_mask=sdpa_mask(batch) to a model with no sliding window, or set share_prefixes=False."
        )
