"""Keeps the template's own tokens apart from text that only spells them.

Before rendering, a nonsense word goes into each such spelling in the data. So those that are whole afterwards are the
template's. They become marks, which the tokenizer turns into their ids, and the nonsense is taken out again.
"""

import os
import re
import secrets
from dataclasses import replace
from typing import Any

from lm_datamodule.encoding.chats.messages import THINK_TAGS, Message, are_plain
from lm_datamodule.encoding.chats.rows import Conversation
from lm_datamodule.encoding.chats.template import ANSWERED, ASKED, CALLED, RETURNED, TOOLS, ChatTemplate
from lm_datamodule.encoding.spellings import spellings_of
from lm_datamodule.encoding.tokenizer import Allowed, Tokenizer

_ENDS = re.compile(r"(?i)(?<![a-z])eo[mst](?![a-z])")
_NONSENSE = "q" + secrets.token_hex(6)


class Guard:
    """For one tokenizer and one template."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, allowed: Allowed) -> None:
        turn_tokens = _turn_tokens(tokenizer, template)
        self.tokenizer = tokenizer.with_specials(turn_tokens)
        """It takes every token that opens or closes a turn for special. Not all tokenizers do."""
        self._spellings = self.tokenizer.spellings(tuple(token for token in allowed if token not in turn_tokens))
        self._whole = spellings_of(self.tokenizer.specials, unless_before=_NONSENSE)
        self.spelt: str | None = None
        """A spelling in the latest chat."""

    def before(self, chat: Conversation) -> Conversation:
        self.spelt = None
        is_plain = not (chat.tools or chat.variables) and are_plain(chat.messages)
        if is_plain and not self._spellings.is_in("".join([message.content or "" for message in chat.messages])):
            return chat
        fields = ("content", "reasoning", "calls", "extras")
        messages = [replace(m, **{name: self._broken(getattr(m, name)) for name in fields}) for m in chat.messages]
        return chat._replace(messages=messages, tools=self._broken(chat.tools), variables=self._broken(chat.variables))

    def after(self, rendered: str) -> str:
        marked = self.tokenizer.mark(rendered, self._whole)
        return marked.replace(_NONSENSE, "") if self.spelt else marked

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spellings.pattern.sub(self._break, value) if self._spellings.is_in(value) else value
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = list(map(self._broken, value))
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        return value

    def _break(self, found: Any) -> str:
        self.spelt = self.spelt or found[0]
        return found[0][0] + _NONSENSE + self._broken(found[0][1:])  # type: ignore[no-any-return]


def _turn_tokens(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    """The added tokens of a plain chat, and those that end a call or lie at either end of its result."""
    find = spellings_of(
        tuple(token for token in tokenizer.added if token.strip() and token not in THINK_TAGS)
    ).pattern.findall
    plain = [ASKED, ANSWERED], [ASKED, ANSWERED, ASKED], [Message("system", "Hello."), ASKED]
    found = {token for chat in plain for token in find(template.trial(chat, prompts=chat[-1] is ASKED))}
    called, returned = template.trial([ASKED, CALLED], TOOLS), template.trial([ASKED, CALLED, RETURNED], TOOLS, True)
    result = find(returned[len(os.path.commonprefix([called, returned])) :])
    # Trials do not reach every way to end a message, such as Llama's <|eom_id|>.
    found |= {token for token in find(template.source) if token in tokenizer.specials and _ENDS.search(token)}
    return found | {*find(called)[-1:], *result[:1], *result[-1:]}
