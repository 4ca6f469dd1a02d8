"""Chats to the texts of their examples, with the template and the variables that each calls for."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from lm_datamodule.base.hashing import content_key
from lm_datamodule.encoding.chats.examples import Example, ExampleMaker
from lm_datamodule.encoding.chats.guard import Guard
from lm_datamodule.encoding.chats.outline import Outlines
from lm_datamodule.encoding.chats.replies import Replies
from lm_datamodule.encoding.chats.rows import Conversation
from lm_datamodule.encoding.chats.template import ChatTemplate
from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer


@dataclass(frozen=True)
class Templates:
    """A source's chat template, and what it is rendered with."""

    default: str
    for_tools: str | None
    """Some tokenizers have a second one for chats with tools."""
    variables: Mapping[str, Any]
    today: str | None
    """The date that it prints, unless the variables give one."""

    @property
    def key(self) -> str:
        """Checkpoints store it."""
        return content_key(self.default, self.variables)

    @property
    def cache_key(self) -> str:
        return content_key(self.key, self.for_tools, self.today)


class Renderer:
    """It remembers what it learns of the templates, and so is for one thread."""

    def __init__(self, tokenizer: Tokenizer, templates: Templates, allowed: Allowed) -> None:
        tokens = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        if "bos_token" not in tokens and tokenizer.bos:  # which has to load the tokenizer
            tokens["bos_token"] = tokenizer.decode(tokenizer.bos)
        if tokenizer.eos_id is not None:
            tokens["eos_token"] = tokenizer.eos_token
        if templates.today is not None:
            tokens["today"] = templates.today
        self._templates, self._variables = templates, {**tokens, **templates.variables}
        self._guard = Guard(tokenizer, ChatTemplate(templates.default, self._variables), allowed)
        self.tokenizer = self._guard.tokenizer
        """The one for the texts that this gives."""
        self._with_variables = functools.lru_cache(maxsize=64)(self._set_up)

    def examples(self, chat: Conversation) -> tuple[list[Example], str | None]:
        """And a special token that the chat spells, if it does."""
        chat = self._guard.before(chat)
        return self._for(chat)[1].examples(chat), self._guard.spelt

    def prompt(self, chat: Conversation) -> str:
        """What a server would give the model after these messages."""
        chat = self._guard.before(chat)
        replies = self._for(chat)[0]
        return replies.render(replies.template.written(chat.messages), chat.tools, prompts=True)

    def _for(self, chat: Conversation) -> tuple[Replies, Outlines]:
        return self._with_variables(
            bool(chat.tools), orjson.dumps(chat.variables, default=str) if chat.variables else b"{}"
        )

    def _set_up(self, has_tools: bool, own_variables: bytes) -> tuple[Replies, Outlines]:
        source = self._templates.for_tools if has_tools and self._templates.for_tools else self._templates.default
        replies = Replies(ChatTemplate(source, self._variables | orjson.loads(own_variables)), self._guard)
        return replies, Outlines(ExampleMaker(replies))
