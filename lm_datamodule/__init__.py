"""One exact, fast LightningDataModule for language-model training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lm_datamodule.base.errors import ConfigError, DataError, ResumeError

if TYPE_CHECKING:
    from lm_datamodule.integrations.attention import cu_seqlens, flex_mask, sdpa_mask
    from lm_datamodule.integrations.isolation import check_isolation
    from lm_datamodule.integrations.lightning.datamodule import LMDataModule
    from lm_datamodule.integrations.losses import target_losses
    from lm_datamodule.integrations.sums import example_sums, pair_sums
    from lm_datamodule.integrations.transformers import TransformersTrainer as TransformersTrainer
    from lm_datamodule.loading.batches import Batch
    from lm_datamodule.sources.chars import Chars
    from lm_datamodule.sources.chat import Chat
    from lm_datamodule.sources.mix import Mix
    from lm_datamodule.sources.pairs import Pairs
    from lm_datamodule.sources.qa import QA
    from lm_datamodule.sources.shards import Shards
    from lm_datamodule.sources.text import Text
    from lm_datamodule.sources.tokenized import Tokenized

__all__ = [
    "QA",
    "Batch",
    "Chars",
    "Chat",
    "ConfigError",
    "DataError",
    "LMDataModule",
    "Mix",
    "Pairs",
    "ResumeError",
    "Shards",
    "Text",
    "Tokenized",
    "check_isolation",
    "cu_seqlens",
    "example_sums",
    "flex_mask",
    "pair_sums",
    "sdpa_mask",
    "target_losses",
]

# Imported on first use, so that `lm-datamodule --help` does not wait for torch.
_MODULES = {
    "LMDataModule": "integrations.lightning.datamodule",
    "check_isolation": "integrations.isolation",
    "target_losses": "integrations.losses",
    "TransformersTrainer": "integrations.transformers",  # not in __all__, since it needs an extra
    **dict.fromkeys(("example_sums", "pair_sums"), "integrations.sums"),
    "Batch": "loading.batches",
    **dict.fromkeys(("cu_seqlens", "flex_mask", "sdpa_mask"), "integrations.attention"),
    **{
        name: f"sources.{name.lower()}"
        for name in ("Text", "Chars", "Shards", "QA", "Chat", "Pairs", "Tokenized", "Mix")
    },
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
