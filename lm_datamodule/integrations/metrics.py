"""Loss, perplexity and bits per byte over all the targets that a loop has seen, on all ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchmetrics import Metric

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.rows.block import IGNORE

# Losses are summed as whole numbers of this fraction of a nat, which has room for 10^11 targets. A sum of floats would
# depend on its order, and Lightning would cast it to half precision along with the model.
_UNITS_PER_NAT = 1 << 24
_LARGEST_LOSS = 1 << 20
_TOTALS = ("loss", "targets", "text_loss", "bytes", "not_finite")


class LossMetrics(Metric):
    """What `LMDataModule.metrics()` returns."""

    full_state_update = False
    totals: torch.Tensor
    """[sources and then evaluation sets, totals]. "text_loss" leaves out the special tokens, which have no bytes."""

    def __init__(
        self, mix_names: Sequence[str], set_names: Sequence[str], token_bytes: Ints | None, prefix: str
    ) -> None:
        """`mix_names` is empty where batches do not say which source a row is of."""
        super().__init__()
        self._mix_names, self._set_names, self._prefix = list(mix_names), list(set_names), prefix
        self._first_set = len(mix_names) or 1
        # No buffer, which DDP would broadcast at every step.
        self._token_bytes = None if token_bytes is None else torch.tensor(token_bytes)
        self.add_state("totals", torch.zeros(self._first_set + len(set_names), len(_TOTALS), dtype=torch.int64), "sum")

    def update(self, losses: torch.Tensor, batch: Any) -> None:
        """`losses` are [B, T], in nats. Those where the batch has no target are passed over."""
        is_tuple = not isinstance(batch, Mapping)
        targets = batch[1] if is_tuple else batch["targets" if "targets" in batch else "shift_labels"]
        if losses.shape not in (targets.shape, (targets.numel(),)):
            raise ConfigError(
                f"metrics.update() takes a loss for each target, {list(targets.shape)}, and got {list(losses.shape)}. "
                'Compute them with reduction="none".'
            )
        is_target = targets != IGNORE
        losses = losses.detach().float().reshape(targets.shape)
        is_finite = losses.abs() < _LARGEST_LOSS
        units = (losses.where(is_target & is_finite, 0) * _UNITS_PER_NAT).round().long()
        sizes = torch.zeros_like(targets)
        if self._token_bytes is not None:
            self._token_bytes = self._token_bytes.to(targets.device)
            sizes = self._token_bytes[targets.clamp(min=0)] * is_target
        by_row = torch.stack(
            [x.sum(1) for x in (units, is_target, units * (sizes > 0), sizes, is_target & ~is_finite)], 1
        )
        if not is_tuple and "eval_set" in batch:
            sources = by_row.new_full([len(by_row)], self._first_set + self._set_names.index(batch["eval_set"]))
        else:
            sources = batch["source_ids"] if self._mix_names else by_row.new_zeros(len(by_row))
        self.totals = self.totals.to(targets.device).index_add(0, sources, by_row)

    def compute(self) -> dict[str, torch.Tensor]:
        """A source or an evaluation set that has had no target is left out."""
        of_sources, of_sets = self.totals[: self._first_set], self.totals[self._first_set :]
        found = self._figures(of_sources.sum(0)) if of_sources.any() or not of_sets.any() else {}
        for name, totals in zip(self._mix_names, of_sources):
            if totals.any():
                found |= {f"{key}/{name}": value for key, value in self._means(totals).items()}
        for name, totals in zip(self._set_names, of_sets):
            if totals.any():
                found |= {f"{name}/{key}": value for key, value in self._figures(totals).items()}
        return {self._prefix + key: value for key, value in found.items()}

    def _figures(self, totals: torch.Tensor) -> dict[str, torch.Tensor]:
        means = self._means(totals)
        return means | {"perplexity": means["loss"].exp()}

    def _means(self, totals: torch.Tensor) -> dict[str, torch.Tensor]:
        loss, targets, text_loss, size, not_finite = totals.tolist()
        ratios = {"loss": (loss, targets)}
        if self._token_bytes is not None:
            ratios["bits_per_byte"] = (text_loss, size * math.log(2))
        return {
            key: totals.new_tensor(
                units / _UNITS_PER_NAT / over if over and not not_finite else math.nan, dtype=torch.float32
            )
            for key, (units, over) in ratios.items()
        }
