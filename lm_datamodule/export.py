"""Encoded sources as token files, so that other machines train with no tokenizer."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from omegaconf import OmegaConf

from lm_datamodule.base.errors import ConfigError, DataError, suggest
from lm_datamodule.config import is_padded, members_of
from lm_datamodule.corpus.splits import SPLITS
from lm_datamodule.corpus.stream import Stream
from lm_datamodule.loading.data import Data
from lm_datamodule.reading.shard_formats import LLMC_FORMATS, LLMC_HEADER_BYTES
from lm_datamodule.sources.files import PATH_OPTIONS

SHARD_TOKENS = 100_000_000
_EXTENSIONS = {"llmc": ".bin", "lines": ".txt"}
_STEP_TOKENS = 1 << 22
_NUMBER = "[0-9]" * 6


def export_shards(
    data: Data,
    folder: str | os.PathLike[str],
    format: Literal["llmc", "lines"] = "llmc",
    shard_tokens: int = SHARD_TOKENS,
    overwrite: bool = False,
) -> list[str]:
    """Write `train_000000.bin` and so on for each split, and a `data.yaml` that reads them. Returns the paths."""
    if format not in _EXTENSIONS:
        raise ConfigError(f"There is no export format {format!r}. {suggest(format, _EXTENSIONS)}")
    if not 0 < shard_tokens < 2**31:
        raise ConfigError(f"shard_tokens must be from 1 to {2**31 - 1}, which a header can hold, not {shard_tokens}.")
    if is_padded(data.source):
        raise ConfigError("Shards cannot hold the loss masks of QA or Chat. Copy the cache to the other machine.")
    folder = Path(folder).expanduser().absolute()
    stems = [_stem(name, split) for name in data.members for split in SPLITS]
    if len(set(stems)) < len(stems):
        raise ConfigError(
            "Two source names differ only in punctuation, and would give the same file names. Rename one."
        )
    patterns = ["data.yaml", *(f"{stem}_{_NUMBER}{extension}" for stem in stems for extension in _EXTENSIONS.values())]
    earlier = sorted(path for pattern in patterns for path in folder.glob(pattern))
    inputs = {name for m in data.members.values() for s in m.splits.values() for name, _ in s.collection.contents}
    if {os.path.realpath(path) for path in earlier} & set(map(os.path.realpath, inputs)):
        raise ConfigError(f"{folder} holds the files that are being read. Export to another folder.")
    if earlier and not overwrite:
        raise ConfigError(f"{earlier[0]} exists. Export to another folder, or ask to overwrite.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier export stays whole until this one is, and none of its shards outlives it.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".export") as draft:
            _write_all(data, Path(draft), folder, _EXTENSIONS[format], shard_tokens)
            for path in earlier:
                path.unlink()
            return [str(path.replace(folder / path.name)) for path in sorted(Path(draft).iterdir())]
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder}: {error.strerror}. Free some space, or use another folder."
        ) from None


def _stem(name: str, split: str) -> str:
    return re.sub(r"[^\w-]", "-", f"{name}_{split}" if name else split)


def _write_all(data: Data, draft: Path, folder: Path, extension: str, shard_tokens: int) -> None:
    size, sources = data.vocabulary.size, {}
    for name, source in members_of(data.source).items():
        described: dict[str, Any] = {"backend": "shards", "vocab_size": size}
        if getattr(source, "bos_id", None) is not None:
            described["bos_id"] = getattr(source, "bos_id", None)
        elif getattr(source, "append_eos", False) or getattr(source, "eos_id", None) is not None:
            described["eos_id"] = source.vocabulary(data.context).eos_id
        for split, opened in data.members[name].splits.items():
            stream, stem = opened.stream, _stem(name, split)
            dtype = "<u2" if (size or np.iinfo(stream.corpus.dtype).max + 1) <= 2**16 else "<u4"
            described[PATH_OPTIONS[split]] = os.path.join(glob.escape(str(folder)), f"{stem}_{_NUMBER}{extension}")
            for number, start in enumerate(range(0, stream.size, shard_tokens)):
                with open(draft / f"{stem}_{number:06}{extension}", "wb") as file:
                    file.writelines(_shard(stream, start, min(start + shard_tokens, stream.size), dtype, extension))
        sources[name] = described
    whole = sources[""] if data.mix is None else {**vars(data.mix), "sources": sources}
    OmegaConf.save({"source": whole, "val_fraction": 0.0}, draft / "data.yaml")


def _shard(stream: Stream, start: int, stop: int, dtype: str, extension: str) -> Iterator[bytes]:
    if extension == ".bin":
        yield np.array([*LLMC_FORMATS[dtype], stop - start], "<i4").tobytes().ljust(LLMC_HEADER_BYTES, b"\0")
    for at in range(start, stop, _STEP_TOKENS):
        ids = stream.read(at, min(at + _STEP_TOKENS, stop))
        yield (
            ids.astype(dtype).tobytes() if extension == ".bin" else ("\n".join(map(str, ids.tolist())) + "\n").encode()
        )
