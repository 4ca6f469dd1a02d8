"""Preference pairs, for DPO and reward models."""

import warnings
from dataclasses import dataclass
from typing import Literal

from lm_datamodule.encoding.pairs import PairEncoder
from lm_datamodule.rows.fitting import Overlong
from lm_datamodule.sources.chat_options import ChatOptions
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.opened import OpenSource


@dataclass(frozen=True, repr=False, kw_only=True)
class Pairs(ChatOptions):
    """Each row has a chosen and a rejected reply to one prompt. A pair is kept, cut or dropped as one."""

    has_default_tokenizer = True
    sides = 2

    backend: Literal["pairs"] = "pairs"
    prompt: str | None = "prompt"
    """A column, used where rows have it. Without one, the prompt is what the sides share."""
    chosen: str = "chosen"
    rejected: str = "rejected"
    overlong: Overlong = "cut"

    def open(self, context: OpenContext) -> OpenSource:
        tokenizer = context.tokenizer
        names = {"chosen": self.chosen, "rejected": self.rejected, "prompt": self.prompt}
        chat_columns = self._chat_columns(names | {"messages": "messages"}, required=("chosen", "rejected"))
        templates = self._templates(context) if self._has_template(tokenizer) else None
        encoder = PairEncoder(tokenizer, tokenizer.allowed(self.allowed_special), chat_columns, templates)
        encoded, selection = self._encode(encoder, chat_columns.wanted, context)
        if 4 * encoded["train"].findings.counts["unshared"] > encoded["train"].documents:
            warnings.warn(
                f"{encoded['train'].contents[0][0]}: the sides of most pairs start differently, so they have no "
                "prompt. If it is in a column of its own, name that with prompt.",
                stacklevel=2,
            )
        identity = names | {"tokenizer": tokenizer.behaviour, "chat_template": templates and templates.key}
        opened = self._open_examples(encoded, context, self.vocabulary(context).pad_id or 0, identity)
        return self._with_notes(opened, selection)
