"""Turns chats into the texts of their examples, with the template and the variables that each chat calls for."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from lm_datamodule.base.hashing import content_key
from lm_datamodule.encoding.chats.examples import Example
from lm_datamodule.encoding.chats.guard import Guard
from lm_datamodule.encoding.chats.jinja import names_in
from lm_datamodule.encoding.chats.masked_parts import without_masked_parts
from lm_datamodule.encoding.chats.messages import are_plain
from lm_datamodule.encoding.chats.outline import Outlines
from lm_datamodule.encoding.chats.records import Conversation
from lm_datamodule.encoding.chats.replies import Replies
from lm_datamodule.encoding.chats.template import ChatTemplate
from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer
from lm_datamodule.reading.unread import Unread


@dataclass(frozen=True)
class Templates:
    """A source's chat template, and what it is rendered with."""

    default: str
    for_tools: str | None
    """The second template that some tokenizers have for chats with tools."""
    variables: Mapping[str, Any]
    today: str | None
    """The date that the template prints, unless the variables give one."""
    max_replies: int
    """The most replies with loss in a chat that is divided."""
    keeps_history: bool = False
    """Each chat is one example, even where the template rewrites its history."""

    @property
    def key(self) -> str:
        """The hash of the template that checkpoints store."""
        return content_key(self.default, self.variables)

    @property
    def cache_key(self) -> str:
        return content_key(self.key, self.for_tools, self.today, self.max_replies, self.keeps_history)


class Renderer:
    """Renders the chats of one source. It caches what it learns about the templates, and is not thread-safe."""

    def __init__(self, tokenizer: Tokenizer, templates: Templates, allowed: Allowed) -> None:
        tokens = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        if "bos_token" not in tokens and tokenizer.bos:  # asked last, since it loads the tokenizer
            tokens["bos_token"] = tokenizer.decode(tokenizer.bos)
        if tokenizer.eos_id is not None:
            tokens["eos_token"] = tokenizer.eos_token
        if templates.today is not None:
            tokens["today"] = templates.today
        self._templates, self._variables = templates, {**tokens, **templates.variables}
        self._guard = Guard(tokenizer, ChatTemplate(templates.default, self._variables), allowed)
        self.tokenizer = self._guard.tokenizer
        """The tokenizer that must encode the rendered texts."""
        self._cached_outlines = functools.lru_cache(maxsize=64)(self._make_outlines)
        self._cached_outlines(False, b"{}").replies.refuse_missing_stop()

    def examples(self, chat: Conversation) -> tuple[list[Example], str | None]:
        """Return the chat's examples, and a special token that its text spells, if there is one."""
        given, chat = chat.messages, self._guard.protect(chat)
        outlines = self._outlines_for(chat)
        examples = outlines.examples(chat)
        if not are_plain(chat.messages) and any(message.masked for message in given):
            examples = [without_masked_parts(example, chat, given, outlines.replies) for example in examples]
        return examples, self._guard.spelt

    def unread(self, chat: Conversation) -> list[Unread]:
        """Return the fields of a chat's record that neither we nor its template read."""
        if not chat.variables and are_plain(chat.messages):
            return list(chat.unread)
        return [*chat.unread, *chat.unread_keys(names_in(self._outlines_for(chat).replies.template.source))]

    @property
    def turn_tokens(self) -> set[str]:
        return self._guard.turn_tokens

    def prompt(self, chat: Conversation) -> str:
        """Return what a server would give the model after these messages."""
        chat = self._guard.protect(chat)
        replies = self._outlines_for(chat).replies
        return replies.render(replies.template.written(chat.messages), chat.tools, prompts=True)

    def _outlines_for(self, chat: Conversation) -> Outlines:
        variables_json = orjson.dumps(chat.variables, default=str) if chat.variables else b"{}"
        return self._cached_outlines(bool(chat.tools), variables_json)

    def _make_outlines(self, has_tools: bool, variables_json: bytes) -> Outlines:
        source = self._templates.for_tools if has_tools and self._templates.for_tools else self._templates.default
        template = ChatTemplate(source, self._variables | orjson.loads(variables_json))
        return Outlines(Replies(template, self._guard), self._templates.keeps_history, self._templates.max_replies)
