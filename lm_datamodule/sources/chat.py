"""Conversations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.chat import ChatEncoder
from lm_datamodule.options import Options
from lm_datamodule.reading.columns import Columns
from lm_datamodule.sources.context import OpenContext, OpenSource
from lm_datamodule.sources.examples import ExampleSource
from lm_datamodule.sources.vocabulary import Vocabulary


@dataclass(frozen=True, repr=False, kw_only=True)
class Chat(ExampleSource):
    """Rows of messages, through a chat template. The assistant's replies and their end tokens are the targets."""

    backend: Literal["chat"] = "chat"
    column: str = "messages"
    chat_template: str | None = None
    """Jinja text, in place of the tokenizer's own template."""
    template_options: Mapping[str, Any] | None = field(default=None, hash=False)
    """Variables for the template, such as `date_string` or `enable_thinking`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat_template is not None and "{" not in self.chat_template:
            raise ConfigError("chat_template must be the template's text, not a name or a path.")

    def why_a_tokenizer_is_needed(self, options: Options) -> str:
        return "Chat, whose template comes with it"

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        return context.tokenizer_vocabulary()

    def open(self, context: OpenContext) -> OpenSource:
        template = self.chat_template or context.tokenizer.settings["chat_template"]
        if not template and context.tokenizer.unreachable:
            raise ConfigError(
                "The Hub could not be asked for the tokenizer's chat template. Try again once it can be reached, "
                "or set chat_template."
            )
        if not template:
            raise ConfigError("The tokenizer has no chat template. Name one that has, or set chat_template.")
        # ShareGPT files have another name for the column.
        names = [self.column, "conversations"] if self.column == Chat.column else [self.column]
        columns = Columns(optional=names, as_text=False)
        encoder = ChatEncoder(context.tokenizer, columns, template, self.template_options or {})
        encoded, selection = self._encode(encoder, columns, context)
        identity = {"column": self.column, "chat_template": encoder.options["template"]}
        opened = self._open_examples(encoded, context, self.vocabulary(context).pad_id or 0, identity)
        return self._with_notes(opened, selection)
