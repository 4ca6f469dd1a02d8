"""Whether a transformers model is causal, and keeps the documents of a packed row apart."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from lm_datamodule.base.arrays import Array
from lm_datamodule.base.errors import ConfigError
from lm_datamodule.feed import Feed
from lm_datamodule.integrations.models import LanguageModel, language_models
from lm_datamodule.loading.batches import BatchSpec, batches_of
from lm_datamodule.loading.blocks import BlockRequest
from lm_datamodule.rows.block import Block

DOCUMENT_TOKENS, _TRIALS = 8, 6
_ROUNDING = 1e-5  # of the largest output
UNPACKING_ADVICE = (
    "Set pack=False and isolate_documents=False (trim_padding=True still saves most padding), or keep the documents "
    'apart in your own code, from the document_ids of "dict" batches.'
)


def check_isolation(model: torch.nn.Module, batch_size: int = 1) -> None:
    """Raise a ConfigError if `model` is not causal, or would let the documents of packed "hf" batches see each other.

    `model` is a transformers model or holds some, on the device and in the precision that it will train in. Each one
    runs on a few tokens, with no gradients. Some kernels keep documents apart only at a `batch_size` of 1.
    """
    check_models(model, packed_rows=min(batch_size, 2), has_loss_of_its_own=False)


def check_model(model: torch.nn.Module, feed: Feed) -> None:
    """What a Trainer checks before its first "hf" batch."""
    is_packed = any(source.keeps_documents_apart(feed.options) for source in feed.sources)
    rows = min(2, max(feed.batch_size, feed.options.eval_batch_size(feed.batch_size)))
    members = [member for source in feed.sources for member in source.members.values()]
    for found in main_models(model):
        is_classifier = type(found.inner).__name__.endswith("ForSequenceClassification")
        if is_classifier and not all(member.keep_end for member in members):
            raise ConfigError(
                f"{found.name} pools at a text's last token, and these batches have that token only as a target. It "
                "would be trained at one token and served at another. Set keep_end=True on each source."
            )
    check_models(
        model, packed_rows=rows if is_packed else 0, has_loss_of_its_own=feed.source.finds_examples(feed.options)
    )


def main_models(module: torch.nn.Module) -> list[LanguageModel]:
    """Beside a model that generates, any other is taken for a helper, such as a reward model."""
    found = list(language_models(module))
    return [model for model in found if _is_decoder(model) and model.inner.can_generate()] or found


def _is_decoder(model: LanguageModel) -> bool:
    return not getattr(model.inner.config, "is_encoder_decoder", False)


def check_models(module: torch.nn.Module, packed_rows: int, has_loss_of_its_own: bool) -> None:
    """With no `packed_rows`, only that each model is causal."""
    for model in main_models(module):
        # A classifier, or an encoder under the user's own head for examples, predicts no next token.
        has_head = model.inner.get_output_embeddings() is not None
        predicts_tokens = has_head or not (has_loss_of_its_own or "Classification" in type(model.inner).__name__)
        with undisturbed(model.outer):
            if predicts_tokens and (not _is_decoder(model) or model.with_weights(partial(_sees_ahead, model))):
                raise ConfigError(
                    f"{model.name} is not causal: it would see in its input the tokens that it is to predict. Use a "
                    'decoder-only model, or build this one\'s inputs and labels yourself from "dict" batches.'
                )
            if packed_rows and _is_decoder(model) and model.with_weights(partial(_leaks, model, packed_rows)):
                raise ConfigError(
                    f"{model.name} lets the documents of a packed row see each other, so it would learn from "
                    f"contexts that do not exist. {UNPACKING_ADVICE}"
                )
            if packed_rows and _is_decoder(model) and not model.with_weights(partial(counts_from_zero, model)):
                raise ConfigError(
                    f"{model.name} would give the documents of a packed row other positions than they have alone. "
                    + UNPACKING_ADVICE
                )


@contextlib.contextmanager
def undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and nothing compiled for the probe's shapes."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
        torch.clear_autocast_cache()  # or a step under the same autocast would get weights that have no gradients


def _sees_ahead(model: LanguageModel) -> bool:
    """Does the output for some tokens change with those after them? A model that cannot be asked is let through."""

    def outputs(kept: Array, other: Array) -> torch.Tensor:
        return _run(model, _plain(np.hstack([kept, other])))[:, :DOCUMENT_TOKENS]

    try:
        return depends_on_others(model, outputs)
    except ConfigError:
        return False


def _leaks(model: LanguageModel, rows: int) -> bool:
    """Does a document's output change with the document before it?"""

    def outputs(kept: Array, other: Array) -> torch.Tensor:
        return _run(model, _packed(np.vstack([other, kept]), rows))[:, DOCUMENT_TOKENS:]

    # DeepSeek V4 sums up blocks of the row, which are longer than the probe.
    return any("compressed" in kind for kind in model.layer_kinds) or depends_on_others(model, outputs)


def counts_from_zero(model: LanguageModel) -> bool:
    """Are the model's own positions those of our `position_ids`? RoBERTa's begin at 2."""
    inputs = _plain(np.random.default_rng(0).integers(0, _ordinary_ids(model), (1, DOCUMENT_TOKENS)))
    told = _run(model, inputs | {"position_ids": torch.arange(DOCUMENT_TOKENS)[None]})
    untold, again = _run(model, inputs), _run(model, inputs)
    return difference(untold, told) <= _ROUNDING + 4 * difference(untold, again)


def depends_on_others(model: LanguageModel, outputs: Callable[[Array, Array], torch.Tensor]) -> bool:
    """Whether `outputs(kept, other)`, which are those of the tokens `kept`, change by more than rounding explains.

    Most models give the very same output. A mixture of experts rounds differently in other company, and that noise is
    measured where nothing can leak: by moving a row within its batch.
    """
    rng, ids = np.random.default_rng(0), _ordinary_ids(model)

    def draw() -> Array:
        return rng.integers(0, ids, (1, DOCUMENT_TOKENS))

    kept, least_change, most_noise = draw(), math.inf, 0.0
    for _ in range(_TRIALS):
        least_change = min(least_change, difference(outputs(kept, draw()), outputs(kept, draw())))
        if least_change > _ROUNDING:
            on_top, below = (_run(model, _plain(np.vstack(batch))) for batch in ([kept, draw()], [draw(), kept]))
            most_noise = max(most_noise, difference(on_top[0], below[1]))
        if least_change <= _ROUNDING + 4 * most_noise:
            return False
    return True


def _ordinary_ids(model: LanguageModel) -> int:
    """How many ids to draw from. The last ones are often special."""
    return int(model.inner.config.get_text_config().vocab_size) // 2 + 1


def _plain(ids: Array) -> dict[str, Any]:
    return {"input_ids": torch.from_numpy(ids), "use_cache": False}


def difference(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).abs().max() / one.abs().max().clamp(min=1e-30))


def _packed(documents: Array, rows: int) -> dict[str, Any]:
    """An "hf" batch without its targets, in which each row holds these two documents."""
    block = Block(np.tile(np.append(documents, 0), (rows, 1)))
    block.number_documents(np.arange(rows) * documents.size + DOCUMENT_TOKENS)
    (batch,) = batches_of(
        BlockRequest(np.arange(rows)), block, rows, BatchSpec("hf", padded=False, trim=False, pin=False)
    )
    return {key: value for key, value in batch.items() if key not in ("labels", "shift_labels", "num_items_in_batch")}


def _run(model: LanguageModel, batch: dict[str, Any]) -> torch.Tensor:
    """The logits or hidden states of the batch's own positions, from the keys of it that the model takes."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as PEFT's, that it drops position_ids
            found = model.outer(**model.inputs_of(batch))
        outputs: torch.Tensor = found[0 if found[0].ndim else 1].float()  # an auxiliary loss may come first
    except Exception as error:  # a model may raise anything
        raise ConfigError(f"{model.name} cannot take a packed batch ({error!r}). {UNPACKING_ADVICE}") from error
    if outputs.ndim != 3:
        raise ConfigError(
            f"{model.name} gives one output for a whole row, and so for all its documents. {UNPACKING_ADVICE}"
        )
    return outputs[:, -batch["input_ids"].shape[1] :]  # prompt tuning puts positions of its own first
