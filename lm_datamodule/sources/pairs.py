"""Preference pairs, for DPO and reward models."""

import warnings
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from lm_datamodule.encoding.chats.pair_records import last_sides_in, sides_in
from lm_datamodule.encoding.chats.records import OTHER_NAMES
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.pairs import PairEncoder
from lm_datamodule.sources.chat_options import ChatOptions
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.opened import OpenSource


@dataclass(frozen=True, repr=False, kw_only=True)
class Pairs(ChatOptions):
    """Each record has a chosen and a rejected reply to one prompt. A pair is kept, cut or dropped as one."""

    has_default_tokenizer = True
    has_next_token_loss = False
    sides = 2

    backend: Literal["pairs"] = "pairs"
    prompt: str | None = "prompt"
    """A column, used where records have it. Without one, the prompt is what the sides share."""
    chosen: str = "chosen"
    rejected: str = "rejected"
    chat_template: Annotated[Any, str | Literal[False] | None] = None
    """As for Chat. False takes the texts as they stand."""

    def fingerprint(self) -> dict[str, Any]:
        return (
            super().fingerprint()
            | self._column_names
            | ({"as they stand": True} if self.chat_template is False else {})
        )

    def open(self, context: OpenContext) -> OpenSource:
        opened = super().open(context)
        train = opened.train.indexed_corpus
        assert isinstance(train, Encoded)
        if 4 * train.stats.counts["unshared"] > train.documents:
            warnings.warn(
                f"{train.contents[0][0]}: the sides of most pairs start differently, so they have no "
                "prompt. If it is in a column of its own, name that with prompt.",
                stacklevel=2,
            )
        return opened

    @property
    def _column_names(self) -> dict[str, str | None]:
        return {"chosen": self.chosen, "rejected": self.rejected, "prompt": self.prompt}

    @property
    def _ignored(self) -> list[str]:
        return super()._ignored + (["prompt", OTHER_NAMES["prompt"]] if self.prompt is None else [])

    @property
    def _corrections(self) -> dict[int, str]:
        return {2: "Pairs has come to train every reply from the first that differs, and to read more forms of text"}

    def _encoder(self, context: OpenContext) -> PairEncoder:
        tokenizer = context.tokenizer
        columns = self._chat_columns(self._column_names | {"messages": "messages"}, required=("chosen", "rejected"))
        is_literal = self.chat_template is False
        templates = self._templates(context) if not is_literal and self._has_template(tokenizer) else None
        rule = last_sides_in if self.train_on == "last" else sides_in
        return PairEncoder(tokenizer, tokenizer.allowed(self.allowed_special), columns, templates, rule, is_literal)
