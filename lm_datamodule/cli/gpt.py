"""The small GPT that `lm-datamodule train` fits."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.validation import Checked
from lm_datamodule.integrations.attention import sdpa_mask


@dataclass(frozen=True, kw_only=True)
class Model(Checked):
    """The options under `model` in the config."""

    width: int = 128
    layers: int = 2
    heads: int = 4
    learning_rate: float = 3e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "width", "layers", "heads")
        self._at_least(0, "learning_rate")
        if self.width % self.heads:
            raise ConfigError(f"model.width={self.width} must be a multiple of model.heads={self.heads}.")


class _Layer(nn.Module):
    """A transformer block: attention, then an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class GPT(LightningModule):
    """A decoder with learnt positions, whose output layer is its embedding."""

    def __init__(self, vocab_size: int, seq_len: int, metrics: Metric, **options: Any) -> None:
        super().__init__()
        self.options, self.metrics = Model(**options), metrics
        self.seq_len, width = seq_len, self.options.width
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.layers = nn.ModuleList(_Layer(width, self.options.heads) for _ in range(self.options.layers))
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def hidden(self, input_ids: Tensor, position_ids: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.tokens(input_ids) + self.positions(position_ids)
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)  # type: ignore[no-any-return]

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Return the loss of each target, [B, T], with 0 where there is none."""
        mask = sdpa_mask(batch) if "position_ids" in batch else None
        hidden = self.hidden(batch["input_ids"], batch.get("position_ids"), mask)
        logits = functional.linear(hidden, self.tokens.weight).float().flatten(0, 1)
        return functional.cross_entropy(logits, batch["targets"].flatten(), reduction="none").view_as(batch["targets"])

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        loss: Tensor = self(batch).sum() / batch["loss_divisor"]
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.metrics.update(self(batch), batch)

    def on_validation_epoch_end(self) -> None:
        for name, value in self.metrics.compute().items():  # already the same on every rank
            self.log(f"val_{name}", value, prog_bar=name == "loss", sync_dist=True)
        self.metrics.reset()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.options.learning_rate, betas=(0.9, 0.95))
        steps = self.trainer.estimated_stepping_batches
        steps = steps if steps > 0 else math.inf
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 10, max(0.1, 1 - step / steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def generate(self, ids: list[int], count: int, stop: int | None) -> list[int]:
        ids = list(ids)
        for _ in range(count):
            hidden = self.hidden(torch.tensor([ids[-self.seq_len :]], device=self.device))[0, -1]
            ids.append(int(torch.multinomial((self.tokens.weight @ hidden / 0.7).softmax(0), 1)))
            if ids[-1] == stop:
                break
        return ids
