"""Conversations to examples whose targets are the assistant's replies and their end tokens."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lm_datamodule.base.hashing import content_key, text_hashes
from lm_datamodule.base.prefetch import prefetch
from lm_datamodule.encoding.chat_template import ChatTemplate, Rendered, messages_of
from lm_datamodule.encoding.encoder import DocumentWriter
from lm_datamodule.encoding.tokenizer import Tokenizer
from lm_datamodule.reading.columns import Columns
from lm_datamodule.reading.inputs import Part
from lm_datamodule.reading.text import LineError

_MARKS = re.compile("(\ufdd0[0-9a-f]+\ufdd1)")


class _Conversation(NamedTuple):
    """A chat that has been rendered, and waits for the tokenizer."""

    line: int
    text: str
    """With marks for the template's special tokens."""
    specials: int
    replies: list[tuple[int, str]]
    """For each reply: how many special tokens come before it, and the text from the last of them up to the reply."""
    plain: str
    """What the splits hash: the messages, without the template."""


@dataclass(frozen=True)
class ChatEncoder:
    """Encodes rows of messages, and finds the tokens of each reply."""

    tokenizer: Tokenizer
    columns: Columns
    template: str
    variables: Mapping[str, Any]

    @property
    def id_limit(self) -> int:
        return self.tokenizer.size

    @property
    def options(self) -> dict[str, Any]:
        tokenizer = {"tokenizer": self.tokenizer.digest, "eos_token": self.tokenizer.eos_token}
        template = content_key(self.template, self.variables)
        return {"kind": "chat", **tokenizer, "column": self.columns.names, "template": template}

    def encode(self, job: Sequence[Part], out: DocumentWriter) -> None:
        tokens = {key: value for key, value in self.tokenizer.settings.items() if key.endswith("_token")}
        if self.tokenizer.bos and "bos_token" not in tokens:
            tokens["bos_token"] = self.tokenizer.decode(self.tokenizer.bos)
        if self.tokenizer.eos_id is not None:
            tokens["eos_token"] = self.tokenizer.eos_token
        template = ChatTemplate(self.template, {**tokens, **self.variables})
        is_special = np.zeros(self.tokenizer.size, bool)
        is_special[self.tokenizer.special_ids] = True
        with prefetch(self._read(job, template), lambda item: sum(2 * len(talk.text) for talk in item[1])) as batches:
            for origin, batch in batches:
                ids, edges = self.tokenizer.encode_all([item.text for item in batch], marked=True)
                specials = np.flatnonzero(is_special[ids])
                firsts = specials.searchsorted(edges)
                for item, found in zip(batch, np.diff(firsts).tolist()):
                    if found != item.specials:
                        with job[origin].blamed():
                            problem = "a message encodes to a special token (the unknown token?)"
                            raise LineError(
                                item.line, f"{problem}, so its replies cannot be found. Fix or remove the row."
                            )
                counts = np.array([len(item.replies) for item in batch], np.int32)
                owners = np.arange(len(batch)).repeat(counts)
                before = np.array([count for item in batch for count, _ in item.replies], np.int64)
                ends = specials[firsts[owners] + before]
                leads = np.where(before > 0, specials[firsts[owners] + before - 1], edges[owners])
                starts = leads + self._shared(ids, leads, [lead for item in batch for _, lead in item.replies])
                out.add(
                    ids.astype(self.tokenizer.dtype),
                    edges[:-1],
                    [item.line for item in batch],
                    origin,
                    hashes=text_hashes(item.plain for item in batch),
                    span_counts=counts,
                    span_starts=(starts - edges[owners]).astype(np.int32),
                    span_stops=(ends + 1 - edges[owners]).astype(np.int32),
                    span_ends=ids[ends].astype(self.tokenizer.dtype),
                    span_is_empty=starts == ends,
                )

    def _shared(self, ids: Any, places: Any, leads: list[str]) -> Any:
        """How many of each lead's tokens stand at its place. A token that joins lead and reply belongs to the reply."""
        distinct = list(dict.fromkeys(leads))
        lead_ids, edges = self.tokenizer.encode_all(distinct, marked=True)
        expected = dict(zip(distinct, np.split(lead_ids, edges[1:-1])))
        shared = []
        for place, lead in zip(places.tolist(), leads):
            wanted = expected[lead].tolist()
            found = ids[place : place + len(wanted)].tolist()
            differing = (i for i, (one, other) in enumerate(zip(wanted, found)) if one != other)
            shared.append(len(wanted) if wanted == found else next(differing, len(found) - 1))
        return np.array(shared, np.int64)

    def _read(self, job: Sequence[Part], template: ChatTemplate) -> Iterator[tuple[int, list[_Conversation]]]:
        split = functools.cache(lambda literal: _MARKS.split(self.tokenizer.mark(literal)))
        for origin, part in enumerate(job):
            for lines, columns in part.tables(self.columns):
                batch = []
                for line, *values in zip(lines, *columns):
                    try:
                        if messages := messages_of(next((v for v in values if v is not None), None), line):
                            plain = "\0".join(f"{message['role']}\0{message['content']}" for message in messages)
                            batch.append(_conversation(template.render(messages, line), line, plain, split))
                    except LineError as error:
                        part.reject(error)
                if batch:
                    yield origin, batch


def _conversation(rendered: Rendered, line: int, plain: str, split: Callable[[str], list[str]]) -> _Conversation:
    """`split` gives a literal's texts with the marks of its special tokens between them."""
    pieces: list[str] = []
    replies, specials, lead = [], 0, 0
    for i, literal in enumerate(rendered.literals):
        parts = split(literal)
        if i and rendered.is_reply[i - 1] and (len(parts) == 1 or parts[0].strip()):
            raise LineError(
                line,
                "the chat template puts no special token right after a reply, so a model could not learn to stop. "
                "Give a chat_template that ends each reply with one, such as eos_token.",
            )
        pieces += parts
        if len(parts) > 1:
            specials, lead = specials + len(parts) // 2, len(pieces) - 2
        if i < len(rendered.contents):
            if rendered.is_reply[i]:
                replies.append((specials, "".join(pieces[lead:])))
            pieces.append(rendered.contents[i])
    return _Conversation(line, "".join(pieces), specials, replies, plain)
