"""Data for tests. Counting tokens make a wrong batch visible at a glance."""

import functools
import json
import socket
import struct
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import lm_datamodule as lm

ROOT = Path(__file__).parent.parent
PROSE = "\n".join(dict.fromkeys(topics.values()))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_EOS = 50256
BYTE_SPECIALS = {"<|endoftext|>": 256, "<sep>": 257, "<pad>": 258, "<end>": 259}
EOS, SEP, PAD, END = BYTE_SPECIALS.values()
PLAIN_CHAT = (
    "{% for m in messages %}<sep>{{ m.role[0] }}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<sep>a{% endif %}"
)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def jsonl(name, rows):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


def llmc(name, ids, dtype="<u2"):
    ids = np.asarray(ids, dtype)
    magic = (20240520, 1) if dtype == "<u2" else (20240801, 7)
    return write(name, struct.pack("<3i", *magic, len(ids)).ljust(1024, b"\0") + ids.tobytes())


def megatron(stem, documents, dtype="<u2", code=8):
    """Each document is a list of sequences."""
    lengths = np.array([len(sequence) for document in documents for sequence in document], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    marks = np.cumsum([0, *map(len, documents)]).astype("<i8")
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(marks))
    write(f"{stem}.idx", head + lengths.tobytes() + offsets.tobytes() + marks.tobytes())
    return write(f"{stem}.bin", np.array([i for d in documents for s in d for i in s], dtype).tobytes())


def counting(count, first=0, name=None, **options):
    """Shards that hold the ids from `first` on."""
    path = Path(name or f"ids_{first}_{count}.bin").absolute()
    if not path.exists():
        llmc(path, range(first, first + count))
    return lm.Shards(path, **options)


@functools.cache
def byte_tokenizer():
    """An id is a UTF-8 byte, so expected rows can be written as text."""
    import tiktoken

    ranks = {bytes([i]): i for i in range(256)}
    return tiktoken.Encoding("bytes", pat_str=r" ?\w+|[\s\S]", mergeable_ranks=ranks, special_tokens=BYTE_SPECIALS)


def module(source, **options):
    """Unshuffled, with nothing held out and the byte tokenizer, unless the test says otherwise."""
    defaults = {"seq_len": 4, "batch_size": 1, "shuffle": False, "val_fraction": 0}
    if not isinstance(source, lm.Shards | lm.Chars | lm.Tokenized | lm.Mix):
        defaults["tokenizer"] = byte_tokenizer()
    data = lm.LMDataModule(source, **defaults | options)
    data.setup("fit")
    return data


def split_ids(source, split="train", **options):
    """Every token of a split, in order."""
    (member,) = module(source, **options).feed.data.members.values()
    opened = member.splits[split].tokens
    return opened.read(0, opened.size).tolist()


def spelt(ids):
    """Byte ids as text: | for EOS, ~ for the separator, _ for padding, $ for the end token, . for no target."""
    signs = {EOS: b"|", SEP: b"~", PAD: b"_", END: b"$", -100: b"."}
    return b"".join(signs.get(int(i)) or bytes([i]) for i in ids).decode()


def text_of(source, split="train", **options):
    return spelt(split_ids(source, split, **options))


def rows(batches, key="input_ids"):
    return [row for batch in batches for row in batch[key].tolist()]


def firsts(batches):
    return [row[0] for row in rows(batches)]


def plain(batches):
    return [{key: getattr(value, "tolist", lambda v=value: v)() for key, value in batch.items()} for batch in batches]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
