"""Keeps the template's own tokens apart from text that only spells them.

Before rendering, a nonsense word goes into each such spelling in the data. So any spelling that is whole afterwards is
the template's. It becomes a mark, which the tokenizer turns into its id, and the nonsense is taken out again.
"""

import os
import re
import secrets
from dataclasses import replace
from typing import Any

from lm_datamodule.encoding.chats.messages import THINK_TAGS, Message, are_plain
from lm_datamodule.encoding.chats.records import Conversation
from lm_datamodule.encoding.chats.template import ANSWERED, ASKED, CALLED, RETURNED, TOOLS, ChatTemplate
from lm_datamodule.encoding.spellings import spellings_of
from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer

_ENDS = re.compile(r"(?i)(?<![a-z])eo[mst](?![a-z])")
_TOKEN_LIKE = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_TEXT_FIELDS = ("content", "reasoning", "calls", "extras")
_NONSENSE = "q" + secrets.token_hex(6)


class Guard:
    """Protects a chat before it is rendered, and marks its text afterwards, for one tokenizer and one template."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, allowed: Allowed) -> None:
        self.turn_tokens = turn_tokens = _turn_tokens(tokenizer, template)
        self.tokenizer = tokenizer.with_specials(turn_tokens)
        """A tokenizer in which every token that opens or closes a turn is special, as not all have it."""
        self._spellings = self.tokenizer.spellings(tuple(token for token in allowed if token not in turn_tokens))
        self._unbroken = spellings_of(self.tokenizer.specials, unless_before=_NONSENSE)
        self.spelt: str | None = None
        """A special token that the latest chat spells, if there is one."""

    def protect(self, chat: Conversation) -> Conversation:
        """Return the chat with the nonsense word inside each spelling of a special token."""
        self.spelt = None
        is_plain = not (chat.tools or chat.variables) and are_plain(chat.messages)
        if is_plain and not self._spellings.is_in("".join([message.content or "" for message in chat.messages])):
            return chat
        messages = [
            replace(message, **{name: self._break_spellings(getattr(message, name)) for name in _TEXT_FIELDS})
            for message in chat.messages
        ]
        tools, variables = self._break_spellings(chat.tools), self._break_spellings(chat.variables)
        return chat._replace(messages=messages, tools=tools, variables=variables)

    def mark(self, rendered: str) -> str:
        """Return a rendered text with marks for the template's special tokens, and the data's spellings restored."""
        marked = self.tokenizer.mark(rendered, self._unbroken)
        return marked.replace(_NONSENSE, "") if self.spelt else marked

    def _break_spellings(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spellings.pattern.sub(self._break_match, value) if self._spellings.is_in(value) else value
        if isinstance(value, dict):
            return {self._break_spellings(key): self._break_spellings(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = list(map(self._break_spellings, value))
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        return value

    def _break_match(self, match: re.Match[str]) -> str:
        spelling = match[0]
        self.spelt = self.spelt or spelling
        return f"{spelling[0]}{_NONSENSE}{self._break_spellings(spelling[1:])}"


def missing_tokens_problem(marked_chat: str, ending: str) -> str | None:
    """Return what to tell the user if a reply's ending looks like a token, though it is none of this tokenizer's."""
    if not (stops := _TOKEN_LIKE.findall(ending)):
        return None
    missing = sorted(set(_TOKEN_LIKE.findall(marked_chat)))
    return (
        f"The chat template ends a reply with {stops[0]}, which is not a special token of this tokenizer, so a model "
        f"could not learn to stop. Call tokenizer.add_tokens({missing}, special_tokens=True) and "
        "model.resize_token_embeddings(len(tokenizer)), pass that object as tokenizer, and stop generation at "
        f"{stops[0]}. Or give a chat_template that ends each reply with eos_token."
    )


def _turn_tokens(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    """Return the added tokens with which the template opens or closes a turn."""
    candidates = tuple(token for token in tokenizer.added if token.strip() and token not in THINK_TAGS)
    tokens_in = spellings_of(candidates).pattern.findall
    found: set[str] = set()
    for chat in ([ASKED, ANSWERED], [ASKED, ANSWERED, ASKED], [Message("system", "Hello."), ASKED]):
        found.update(tokens_in(template.trial(chat, prompts=chat[-1] is ASKED)))
    # Around a tool, only the token that ends the call counts, and the two at the ends of its result.
    called = template.trial([ASKED, CALLED], TOOLS)
    returned = template.trial([ASKED, CALLED, RETURNED], TOOLS, prompts=True)
    in_result = tokens_in(returned[len(os.path.commonprefix([called, returned])) :])
    found.update(tokens_in(called)[-1:], in_result[:1], in_result[-1:])
    # Trials do not reach every way to end a message, such as Llama's <|eom_id|>.
    found.update(token for token in tokens_in(template.source) if token in tokenizer.specials and _ENDS.search(token))
    return found
