"""Conversations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from lm_datamodule.base.errors import DataError, brief
from lm_datamodule.encoding.chats.encoder import ChatEncoder
from lm_datamodule.encoding.chats.messages import BadChat
from lm_datamodule.encoding.chats.records import chats_in, last_replies_in
from lm_datamodule.options import Options
from lm_datamodule.reading.columns import Table
from lm_datamodule.reading.json_records import pick_record
from lm_datamodule.reading.text import LineError
from lm_datamodule.sources.chat_options import ChatOptions
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.example_warnings import warn_of_repeated_history
from lm_datamodule.sources.opened import OpenSource


@dataclass(frozen=True, repr=False, kw_only=True)
class Chat(ChatOptions):
    """Records of messages, through the model's own chat template.

    Each reply is trained in the context that an inference server would give it, on what the model must then write.
    """

    has_prompts = True

    backend: Literal["chat"] = "chat"
    column: str = "messages"
    prompt: str | None = None
    """A column, for records that have no list of messages. None means "prompt", or Alpaca's columns."""
    completion: str | None = None
    """The column of the reply to that. None means "completion", or Alpaca's "output"."""
    history: Literal["exact", "kept"] = "exact"
    """With "kept", each chat is one example, in which each reply stays as the model wrote it."""

    def why_a_tokenizer_is_needed(self, options: Options) -> str:
        return "Chat, whose template comes with it"

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | self._changed("prompt", "completion", "history") | {"column": self.column}

    def open(self, context: OpenContext) -> OpenSource:
        opened = super().open(context)
        if not self.share_prefixes:
            warn_of_repeated_history(opened.train)
        return opened

    def prompt_ids(self, question: Any, context: OpenContext) -> list[int]:
        """`question` is a list of messages, a user's text, or a mapping of columns as in a record."""
        encoder = self._encoder(context)
        chat_columns, renderer = encoder.chat_columns, encoder.renderer()
        try:
            if isinstance(question, Mapping):
                values = pick_record(dict(question), chat_columns.wanted)
                (record,) = chat_columns.records(Table([0], [[value] for value in values], [0]))
            else:
                record = {"prompt": list(question) if isinstance(question, tuple) else question}
            if not (messages := chat_columns.opening(record)):
                raise BadChat(f"there are no messages in {brief(question)}.")
            text = renderer.prompt(chat_columns.conversation(record, messages))
        except (BadChat, LineError) as error:
            raise DataError(f"prompt(): {getattr(error, 'problem', error)}") from None
        return renderer.tokenizer.encode_all([text], marked=True)[0].tolist()  # type: ignore[no-any-return]

    @property
    def _corrections(self) -> dict[int, str]:
        in_context = "Chat has come to train each reply in the context that it has at inference"
        return {1: in_context, 2: "Chat has come to read more of the fields of a row"}

    def _encoder(self, context: OpenContext) -> ChatEncoder:
        filters = self._rules.filters
        names = {
            "messages": self.column,
            "prompt": self.prompt or "prompt",
            "completion": self.completion or "completion",
        }
        # These are read only to refuse records that have them.
        refused = {
            "chosen": "chosen",
            "rejected": "rejected",
            "label": None if "label" in [*(filters.columns if filters else ()), *(self.carry or ())] else "label",
        }
        tokenizer, chat_columns = context.tokenizer, self._chat_columns(names | refused)
        allowed = tokenizer.allowed(self.allowed_special)
        rule = last_replies_in if self.train_on == "last" else chats_in
        templates = replace(self._templates(context), keeps_history=self.history == "kept")
        return ChatEncoder(tokenizer, allowed, chat_columns, templates, rule)
