"""Files of token ids, in sliding windows or as packed documents."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.corpus.corpus import MAX_IDS
from lm_datamodule.corpus.indexed_corpus import IndexedCorpus
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.id_lines import IdLineEncoder
from lm_datamodule.options import Options
from lm_datamodule.order.shuffle import Locality
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.reading.file_names import extensions
from lm_datamodule.reading.picker import RecordRules
from lm_datamodule.reading.selection import Selection
from lm_datamodule.reading.shard_formats import token_files
from lm_datamodule.reading.shard_masks import is_mask, mask_error
from lm_datamodule.reading.shard_set import ShardSet
from lm_datamodule.reading.split_names import PATH_OPTIONS
from lm_datamodule.rows.documents import PackedDocuments
from lm_datamodule.rows.windows import Boundaries
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.files import FileSource, encode_splits
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.vocabulary import Vocabulary
from lm_datamodule.sources.windowed import RowCutter, tail_splits

# Evaluation mixes the rows of this many runs at a time, each from a random place. A remote run takes one request.
_EVAL_RUNS, _EVAL_RUN_TOKENS, _EVAL_RUN_ROWS = 64, 1 << 17, 16


@dataclass(frozen=True, repr=False, kw_only=True)
class Shards(FileSource):
    """Token files, read in place: llm.c, Megatron, datatrove, NumPy, headerless, or one id per line."""

    is_encoded_already = True

    backend: Literal["shards"] = "shards"
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    """Needed for files that do not say."""
    vocab_size: int | None = None
    eos_id: int | None = None
    """The id that ends each document."""
    bos_id: int | None = None
    """Or the id that starts each."""
    shuffle_shards: int | None = None
    """Shuffle the shards, then the rows within this many at a time, so that remote shards can stream."""
    format: Literal["binary", "lines"] | None = None
    """None means one id per line for .txt files, and binary for the rest."""
    pack: bool = False
    """Rows of whole documents that do not see each other, in place of windows. It needs an index."""
    ignore_masks: bool = False
    """Put loss on every token, though there are mask files beside the ids. Those are left out."""
    unchecked: bool = False
    """Read even a mask or another library's chunk as ids, for a run that began so."""

    def __post_init__(self) -> None:
        if isinstance(self.dtype, np.dtype | type):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        super().__post_init__()
        self._at_least(1, "vocab_size", "shuffle_shards")
        self._at_least(0, "eos_id", "bos_id")
        if self.eos_id is not None and self.bos_id is not None:
            raise ConfigError("Shards takes eos_id or bos_id, not both. Keep the one that every document has.")
        if (delimiter := self.eos_id or self.bos_id or 0) >= (self.vocab_size or MAX_IDS):
            raise ConfigError(
                f"eos_id or bos_id is {delimiter}, outside vocab_size={self.vocab_size}. Fix one of them."
            )

    def vocabulary(self, context: OpenContext) -> Vocabulary:
        known = context.vocabulary_of_ids(self.vocab_size)
        eos_id = known.eos_id if self.eos_id is None else self.eos_id
        pad_id = (eos_id or 0) if known.pad_id is None and (self.vocab_size or eos_id is not None) else known.pad_id
        return dataclasses.replace(known, eos_id=eos_id, pad_id=pad_id)

    def delimiter(self, context: OpenContext) -> dict[str, int | None]:
        return {option: value for option in ("eos_id", "bos_id") if (value := getattr(self, option)) is not None}

    def open(self, context: OpenContext) -> OpenSource:
        vocabulary = self.vocabulary(context)
        size = vocabulary.size or context.vocabulary.size
        selection = self._select(context, "any" if self.format else "tokens", list if self.format else token_files)
        if not self.unchecked:
            self._leave_out_masks(selection)
        corpora = {split: self._collect(split, found, size, context) for split, found in selection.files.items()}
        fractions = self._fractions(context, corpora)
        spans = tail_splits(corpora["train"], fractions, fraction_counts_documents=True)
        delimiters = None if self.eos_id is None and self.bos_id is None else Boundaries(None, self.eos_id, self.bos_id)
        options = context.options
        fingerprint = {
            "shuffle_shards": self.shuffle_shards if options.shuffle else None,
            "eos_id": self.eos_id if options.isolate_documents else None,
            "bos_id": self.bos_id if options.isolate_documents else None,
        }
        cutter = RowCutter.of(
            context, vocabulary.pad_id, packs=self.pack, delimiters=delimiters, keeps_shards_apart=True
        )
        opened = cutter.open(corpora, spans, fractions, context.cache, fingerprint)
        splits = {
            split: dataclasses.replace(found, locality=self._locality(context.use_of(split), found, options))
            for split, found in opened.splits.items()
        }
        train = corpora["train"]
        file_fingerprints = train.file_fingerprints() if isinstance(train, ShardSet) else {}
        return self._with_notes(
            dataclasses.replace(opened, splits=splits, file_fingerprints=file_fingerprints), selection
        )

    def _leave_out_masks(self, selection: Selection) -> None:
        """Take the masks out of the files that the paths gave. That is an error without `ignore_masks`."""
        for split, files in selection.files.items():
            masks = dict.fromkeys(filter(is_mask, files))
            if masks and not self.ignore_masks:
                raise mask_error(next(iter(masks)), is_among_ids=True)
            if len(masks) == len(set(files)):
                raise DataError(f"{PATH_OPTIONS[split]} gives only masks, such as {files[0].name}. Name the ids.")
            selection.files[split] = [file for file in files if file not in masks]
            selection.note("left out by ignore_masks", [mask.name for mask in masks])

    def _locality(self, split: Split, opened: OpenSplit, options: Options) -> Locality | None:
        rows, corpus = opened.rows.count, opened.tokens.corpus
        if split != "train":  # the same for local shards, so that moving the files changes no result
            run = max(_EVAL_RUN_ROWS, _EVAL_RUN_TOKENS // (options.eval_stride or options.seq_len_of(split)))
            return Locality(np.append(np.arange(0, rows, run), rows), _EVAL_RUNS) if rows > run * _EVAL_RUNS else None
        group = self.shuffle_shards if options.shuffle else int(corpus.remote.any())
        if not group or not rows:
            return None
        if isinstance(opened.rows, PackedDocuments):
            return Locality(np.unique(opened.rows.plan["rows_before"]), group)
        # A row belongs to the shard that it starts in.
        return Locality(np.unique(np.minimum(-(-corpus.edges // (options.stride or options.seq_len)), rows)), group)

    def _paths(self) -> dict[Split, Any]:
        return {split: self._resolve(paths) for split, paths in super()._paths().items()}

    def _resolve(self, paths: Any) -> Any:
        """Megatron names a pair of files by their common stem."""
        if not isinstance(paths, str):
            return [self._resolve(path) for path in paths]
        stem, extension = os.path.splitext(paths)
        if extension == ".idx":
            return stem + ".bin"
        local = os.path.expanduser(paths)
        return paths + ".bin" if not os.path.exists(local) and os.path.exists(local + ".idx") else paths

    def _collect(self, split: Split, files: list[File], size: int | None, context: OpenContext) -> IndexedCorpus:
        as_lines = {self.format == "lines" if self.format else extensions(file.name)[0] == ".txt" for file in files}
        if len(as_lines) > 1:
            raise DataError(f"{PATH_OPTIONS[split]} holds both .txt and binary files. Pick one kind with a glob.")
        if True in as_lines:
            if self.dtype is not None:
                raise ConfigError(
                    f"dtype has no effect, since {files[0].name} is read as one id per line. "
                    'Leave it out, or set format="binary".'
                )
            digests = context.cache.memo.digests(files, context.runner)
            inputs = [
                FileInput(file, digest, "text", self.encoding, RecordRules()) for file, digest in zip(files, digests)
            ]
            return encode_splits({split: inputs}, IdLineEncoder(size), context)[split]
        may_hash = context.may_hash if context.use_of(split) == "train" else lambda size: False
        shards = ShardSet(files, self.dtype, size or MAX_IDS, context.cache, context.copies, may_hash, self.unchecked)
        if not (self.ignore_masks or self.unchecked):
            shards.refuse_masks()
        if not shards.corpus.size:
            raise DataError(f"The {split} data ({files[0].name}) is empty. Check {PATH_OPTIONS[split]}.")
        return shards
