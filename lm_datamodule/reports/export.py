"""Encoded sources as token files, so that other machines train with no tokenizer."""

import glob
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from omegaconf import OmegaConf

from lm_datamodule.base.errors import ConfigError, suggest
from lm_datamodule.base.urls import StorageOptions, public_options
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.corpus.splits import SPLITS
from lm_datamodule.reading.shard_formats import LLMC_FORMATS, LLMC_HEADER_BYTES
from lm_datamodule.reading.split_names import PATH_OPTIONS
from lm_datamodule.reports.export_folder import ExportFolder
from lm_datamodule.rows.masked import MaskedRows
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.opened import OpenSplit

SHARD_TOKENS = 100_000_000
_EXTENSIONS = {"llmc": ".bin", "lines": ".txt"}
_STEP_TOKENS = 1 << 22
_NUMBER = "[0-9]" * 6


def export_shards(
    data: OpenData,
    folder: str | os.PathLike[str],
    format: Literal["llmc", "lines"] = "llmc",
    shard_tokens: int = SHARD_TOKENS,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> list[str]:
    """Write `train_000000.bin` and so on for each split, and a `data.yaml` that reads them. Returns the paths.

    `folder` may be a URL, for which `storage_options` are passed to fsspec. Shards have no masks, so the training
    documents that are masked are left out.
    """
    _check_exportable(data, format, shard_tokens)
    out, extension = ExportFolder(os.fspath(folder), storage_options), _EXTENSIONS[format]
    splits: dict[str, OpenSplit] = {}
    for name, member in data.members.items():
        splits |= {_stem(data, name, split): opened for split, opened in member.splits.items()}
    earlier = out.replaceable([f"{stem}_{_NUMBER}{extension}" for stem in splits], overwrite)
    resolve = str if out.is_remote else os.path.realpath
    inputs = {resolve(name) for opened in splits.values() for name, _ in opened.indexed_corpus.contents}
    if any(resolve(f"{out.name}/{name}") in inputs for name in earlier):
        raise ConfigError(f"{out.name} holds the files that are being read. Export to another folder.")
    with out.drafting():
        for stem, opened in splits.items():
            tokens = opened.tokens.without(opened.rows.edges) if isinstance(opened.rows, MaskedRows) else opened.tokens
            id_limit = data.vocabulary.size or np.iinfo(tokens.corpus.dtype).max + 1
            dtype = "<u2" if id_limit <= 2**16 else "<u4"
            for number, start in enumerate(range(0, tokens.size, shard_tokens)):
                stop = min(start + shard_tokens, tokens.size)
                out.write(f"{stem}_{number:06}{extension}", partial(_contents, tokens, start, stop, dtype, extension))
        return out.publish(_config(data, out.name, extension, storage_options), earlier)


def _check_exportable(data: OpenData, format: str, shard_tokens: int) -> None:
    if format not in _EXTENSIONS:
        raise ConfigError(f"There is no export format {format!r}. {suggest(format, _EXTENSIONS)}")
    if not 0 < shard_tokens < 2**31:
        raise ConfigError(f"shard_tokens must be from 1 to {2**31 - 1}, which a header can hold, not {shard_tokens}.")
    if data.source.is_streamed:
        raise ConfigError("A stream has no end to export up to. Leave out stream, so that all of it is encoded.")
    if any(member.has_examples for member in data.source.members.values()):
        raise ConfigError("Shards cannot hold the loss masks of examples. Copy the cache to the other machine.")
    stems = [_stem(data, name, split) for name in data.members for split in SPLITS]
    if len(set(stems)) < len(stems):
        raise ConfigError(
            "Two source names differ only in punctuation, and would give the same file names. Rename one."
        )


def _stem(data: OpenData, name: str, split: str) -> str:
    """Return how the names of a split's files begin."""
    stored_name = data.source.stored_name(name)
    return re.sub(r"[^\w-]", "-", f"{stored_name}_{split}" if stored_name else split)


def _config(data: OpenData, folder: str, extension: str, storage_options: StorageOptions) -> str:
    """Return the YAML that reads the export."""
    sources = {}
    for name, member in data.source.members.items():
        described: dict[str, Any] = {"backend": "shards", "vocab_size": data.vocabulary.size}
        described |= member.delimiter(data.context)
        for split in data.members[name].splits:
            described[PATH_OPTIONS[split]] = f"{glob.escape(folder)}/{_stem(data, name, split)}_{_NUMBER}{extension}"
        sources[name] = described | ({"storage_options": public_options(storage_options)} if storage_options else {})
    return OmegaConf.to_yaml({"source": data.source.with_members(sources), "val_fraction": 0.0})


def _contents(tokens: SplitTokens, start: int, stop: int, dtype: str, extension: str) -> Iterator[bytes]:
    if extension == ".bin":
        yield np.array([*LLMC_FORMATS[dtype], stop - start], "<i4").tobytes().ljust(LLMC_HEADER_BYTES, b"\0")
    for at in range(start, stop, _STEP_TOKENS):
        ids = tokens.read(at, min(at + _STEP_TOKENS, stop))
        if extension == ".bin":
            yield ids.astype(dtype).tobytes()
        else:
            yield ("\n".join(map(str, ids.tolist())) + "\n").encode()
