"""Questions and answers."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lm_datamodule.base.errors import DataError, brief
from lm_datamodule.encoding.qa import QAEncoder
from lm_datamodule.reading.json_records import pick_record
from lm_datamodule.reading.selection import Selection
from lm_datamodule.reading.template import Template
from lm_datamodule.reading.text import LineError
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.examples import ExampleSource
from lm_datamodule.sources.vocabulary import Vocabulary


@dataclass(frozen=True, repr=False, kw_only=True)
class QA(ExampleSource):
    """Each record becomes a prompt, an answer and an end token. The answer and the end token are the targets."""

    has_default_tokenizer = has_prompts = True

    backend: Literal["qa"] = "qa"
    question: str = "question"
    answer: str = "answer"
    template: str | None = None
    """A format string over a record's columns, in place of the question."""
    sep_token: str | None = None
    """One token between prompt and answer. None means a newline in the text, or nothing after a template."""
    end_token: str | None = None
    """None means EOS."""
    pad_token: str | None = None
    """None means the tokenizer's, or else the end token."""
    train_on_question: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template is not None:
            Template.parse(self.template)

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        return dataclasses.replace(context.tokenizer_vocabulary(), pad_id=self._pad_id(context))

    def prompt_ids(self, question: Any, context: OpenContext) -> list[int]:
        encoder = self._encoder(context)
        if not isinstance(question, str | Mapping):
            raise DataError(f"For QA, prompt() takes a question or a mapping of columns, not {brief(question)}.")
        if isinstance(question, str) and len(set(encoder.fields)) > 1:
            raise DataError(f"The template needs {', '.join(encoder.fields)}. Pass prompt() a mapping with each.")
        record = dict.fromkeys(encoder.fields, question) if isinstance(question, str) else dict(question)
        try:
            values = pick_record(record, dataclasses.replace(encoder.columns, required=encoder.columns.required[:-1]))
        except LineError as error:
            raise DataError(f"prompt(): {error.problem}") from None
        return encoder.prompt_ids([[value] for value in values])[0]

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"train_on_question": self.train_on_question}

    @property
    def _trains_on_all(self) -> bool:
        return self.train_on_question

    @property
    def _corrections(self) -> dict[int, str]:
        as_one_text = {} if self.sep_token else {1: "QA has come to encode a prompt and its answer as one text"}
        return as_one_text | super()._corrections

    def _without_effect(self, selection: Selection) -> dict[str, str]:
        has_template = {"question": "template takes its place. Leave it out."} if self.template is not None else {}
        return super()._without_effect(selection) | has_template

    def _encoder(self, context: OpenContext) -> QAEncoder:
        tokenizer, allowed = context.tokenizer, context.tokenizer.allowed(self.allowed_special)
        return QAEncoder(tokenizer, allowed, self.question, self.answer, self.template, self.sep_token, self.end_token)

    def _pad_id(self, context: OpenContext) -> int:
        if self.pad_token is not None:
            return context.tokenizer.token_id(self.pad_token, "pad_token")
        return self._encoder(context).end_id if context.tokenizer.pad_id is None else context.tokenizer.pad_id
