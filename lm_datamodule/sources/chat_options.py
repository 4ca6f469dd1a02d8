"""The options of the sources that render records with a chat template."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.encoding.chats.records import OTHER_NAMES, ChatColumns
from lm_datamodule.encoding.chats.renderer import Templates
from lm_datamodule.encoding.definition import template_in
from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.rows.fitting import Overlong
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.conventions import Conventions
from lm_datamodule.sources.examples import ExampleSource


@dataclass(frozen=True, repr=False, kw_only=True)
class ChatOptions(ExampleSource):
    """A source of examples whose records may be messages."""

    takes_messages = True

    system: str | None = "system"
    """A column, used where records have it. None ignores it."""
    tools: str | None = "tools"
    """A column of tool schemas, used where records have it. None ignores it."""
    reasoning: bool = True
    """False drops the reasoning of replies."""
    train_on: Literal["all", "last"] = "all"
    """Which replies have loss."""
    chat_template: str | None = None
    """Jinja text or the path of a file of it, in place of the tokenizer's own template. A file is read at once."""
    template_options: Mapping[str, Any] | None = field(default=None, hash=False)
    """Variables for the template, such as `enable_thinking`."""
    overlong: Overlong = "cut"
    max_replies: int = 500
    """The most replies with loss in a chat that is divided. Time and memory grow with the square of that number."""
    share_prefixes: bool = False
    """With `pack`: what examples have in common stands in the row once."""
    ignore: Sequence[str] | None = field(default=None, hash=False)
    """Columns and keys that are not read, and may be dropped."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.chat_template, str) and "{" not in self.chat_template:
            object.__setattr__(self, "chat_template", template_in(self.chat_template))

    def conventions(self, context: OpenContext) -> Conventions:
        """The date is that of the source's first use with this cache, so that it is not encoded again each day."""
        settings = context.tokenizer.settings
        texts = [
            self.chat_template or settings["chat_template"],
            self.chat_template or settings.get("tool_use_template"),
        ]
        if "today" in (self.template_options or {}) or not any("strftime_now" in (text or "") for text in texts):
            return context.conventions
        key = ["date of a template", texts, self.as_hparams()]
        today = context.cache.memo.recall(key, lambda: datetime.date.today().isoformat())
        return replace(context.conventions, today=today)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | self._changed("system", "tools", "reasoning", "train_on")

    @property
    def _ignored(self) -> list[str]:
        options = [option for option in ("system", "tools") if getattr(self, option) is None]
        return [*(self.ignore or ()), *options, *(OTHER_NAMES[option] for option in options)]

    def _chat_columns(self, names: Mapping[str, str | None], required: tuple[str, ...] = ()) -> ChatColumns:
        return ChatColumns({**names, "system": self.system, "tools": self.tools}, self.reasoning, required)

    def _has_template(self, tokenizer: Tokenizer) -> bool:
        found = bool(self.chat_template or tokenizer.settings["chat_template"])
        if not found and tokenizer.unreachable:
            raise ConfigError(
                "The Hub could not be asked for the tokenizer's chat template. Try again once it can be reached, "
                "or set chat_template."
            )
        return found

    def _templates(self, context: OpenContext) -> Templates:
        tokenizer = context.tokenizer
        if not self._has_template(tokenizer):
            raise ConfigError("The tokenizer has no chat template. Name one that has, or set chat_template.")
        for_tools = None if self.chat_template else tokenizer.settings.get("tool_use_template")
        default = self.chat_template or tokenizer.settings["chat_template"]
        return Templates(default, for_tools, self.template_options or {}, context.conventions.today, self.max_replies)
