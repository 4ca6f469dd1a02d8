"""The options that sources share, and the inputs that they name."""

import codecs
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from os import PathLike
from typing import Annotated, Any

from lm_datamodule.base import remote, urls
from lm_datamodule.base.errors import ConfigError, DataError, counted, printable, quoted_option
from lm_datamodule.base.storage import File
from lm_datamodule.base.urls import StorageOptions
from lm_datamodule.base.validation import plain, storable
from lm_datamodule.cache.memo import Mapper
from lm_datamodule.corpus.splits import Split, SplitFractions
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.encoder import Encoder
from lm_datamodule.reading.first_bytes import head_of, is_binary
from lm_datamodule.reading.folders import Wanted, read_folder
from lm_datamodule.reading.inputs import Input
from lm_datamodule.reading.paths import Listing, list_files
from lm_datamodule.reading.patterns import excluding
from lm_datamodule.reading.read_stats import Note
from lm_datamodule.reading.selection import Selection, SplitChoice, select_files
from lm_datamodule.reading.split_names import PATH_OPTIONS
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.opened import OpenSource
from lm_datamodule.sources.source import Source

# OmegaConf refuses a dataclass that has such a union, and hydra.utils.instantiate passes its arguments through it.
Paths = Annotated[Any, str | PathLike[str] | Sequence[str | PathLike[str]] | None]


@dataclass(frozen=True, repr=False)
class FileSource(Source):
    """The options of every source that reads files."""

    path: Paths = None
    """A file, folder, glob, URL or list of them."""
    _: KW_ONLY
    val_path: Paths = None
    test_path: Paths = None
    exclude: Annotated[Any, str | Sequence[str] | None] = None
    """Files to leave out, as patterns in the style of .gitignore."""
    fraction: float = 1.0
    """Keep this first part of the training documents, or of the tokens where documents are unknown."""
    max_documents: int | None = None
    """Keep at most this many training documents."""
    encoding: str = "utf-8"
    """The encoding of text files."""
    storage_options: Mapping[str, Any] | None = field(default=None, hash=False)
    """Passed to fsspec for URLs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_documents")
        if not 0 < self.fraction <= 1:
            raise ConfigError(f"fraction must be above 0 and at most 1, not {self.fraction}.")
        for option in PATH_OPTIONS.values():
            if (paths := getattr(self, option)) in ("", []) or (isinstance(paths, list) and "" in paths):
                raise ConfigError(f"{option} is empty. Name a file, folder, glob or URL, or leave it out.")
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise ConfigError(
                f'encoding={quoted_option(self.encoding)} is not a text encoding. Try "utf-8" or "cp1252".'
            ) from None
        excluding(self.exclude)
        self._check_location()

    def __repr__(self) -> str:
        values = self._without_credentials()
        changed = (f.name for f in dataclasses.fields(self) if values[f.name] != f.default)
        return f"{type(self).__name__}({', '.join(f'{name}={values[name]!r}' for name in changed)})"

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"encoding": codecs.lookup(self.encoding).name.removesuffix("-sig")}

    def as_hparams(self) -> dict[str, Any]:
        return {option: storable(value) for option, value in self._without_credentials().items()}

    def _changed(self, *options: str) -> dict[str, Any]:
        """Return the options that differ from their defaults, since an earlier state has no value for the others."""
        changed = (option for option in options if getattr(self, option) != getattr(type(self), option))
        return {option: "None" if getattr(self, option) is None else getattr(self, option) for option in changed}

    @property
    def _storage_options(self) -> StorageOptions:
        """A copy that a library may edit."""
        return plain(self.storage_options)  # type: ignore[no-any-return]

    def _without_credentials(self) -> dict[str, Any]:
        values = self.as_mapping()
        for option in (*PATH_OPTIONS.values(), "dataset"):
            if isinstance(paths := values.get(option), str | list):
                values[option] = urls.redact(paths) if isinstance(paths, str) else list(map(urls.redact, paths))
        return values | {"storage_options": self.storage_options and urls.public_options(self.storage_options)}

    def may_validate(self, val_fraction: float) -> bool:
        may_be_a_folder = isinstance(self.path, str) and not os.path.isfile(os.path.expanduser(self.path))
        return val_fraction > 0 or self.val_path is not None or may_be_a_folder

    def _check_location(self) -> None:
        if self.path is None:
            raise ConfigError(f"{type(self).__name__} needs a path: a file, folder, glob or URL.")

    def _paths(self) -> dict[Split, Any]:
        return {split: paths for split, option in PATH_OPTIONS.items() if (paths := getattr(self, option)) is not None}

    @property
    def _reads_texts_as_records(self) -> bool:
        return False

    def _split_choice(self) -> SplitChoice:
        return SplitChoice()

    def _select(
        self, context: OpenContext, wanted: Wanted, take_whole: Callable[[list[File]], list[File]], skips: bool = False
    ) -> Selection:
        is_excluded, memo = excluding(self.exclude), context.cache.memo

        def listing(path: str, option: str) -> Listing:
            return list_files(path, option, self._storage_options, str(context.cache.root), is_excluded, skips)

        def looks_binary(file: File) -> bool:
            return is_binary(head_of(file), self.encoding, by_any_nul=True)

        def are_binary(files: list[File]) -> list[bool]:
            mapper: Mapper = remote.in_threads if files and files[0].remote else map
            return memo.about(files, ["is binary", self.encoding], looks_binary, mapper)

        remote.forget_commits()
        folder = partial(read_folder, wanted=wanted, are_binary=are_binary)
        paths, choice = self._paths(), self._split_choice()._replace(is_eval_set=context.is_eval_set)
        if context.is_eval_set:  # a data set may bring a validation split that nobody has named
            paths = {"train": paths["train"]} if paths else {}
        return select_files(
            paths, listing, folder, take_whole, bool(self.exclude), choice, self._reads_texts_as_records
        )

    def _with_notes(self, opened: OpenSource, selection: Selection) -> OpenSource:
        """Add the account of what was left out, held out or changed."""
        notes, fingerprint = list(selection.notes), opened.fingerprint
        _log_in_one_line(selection.notes)
        for split, found in opened.splits.items():
            is_own = split == "train" or found.indexed_corpus is not opened.train.indexed_corpus
            if is_own and isinstance(found.indexed_corpus, Encoded):
                read = found.indexed_corpus.stats.notes()
                notes += read if split == "train" else (dataclasses.replace(n, unit=f"{split} {n.unit}") for n in read)
        train = opened.train.indexed_corpus
        if isinstance(train, Encoded) and (train.stats.bad_files or train.stats.bad_records):
            fingerprint = fingerprint | {"on_error": "skip"}  # it counts only where it applies
        whole = None if selection.is_whole else [urls.redact(self.path)]
        cardless = selection.cardless_path and urls.redact(selection.cardless_path)
        opened = dataclasses.replace(opened, whole_path=whole, cardless_path=cardless, is_divided=selection.is_divided)
        return dataclasses.replace(opened, notes=notes, fingerprint=fingerprint)

    def _fractions(self, context: OpenContext, named_splits: Mapping[Split, Any]) -> SplitFractions:
        val = 0.0 if "val" in named_splits else context.options.val_fraction
        test = 0.0 if "test" in named_splits else context.options.test_fraction
        return SplitFractions(float(val), float(test), float(self.fraction), self.max_documents)


def _log_in_one_line(notes: Sequence[Note]) -> None:
    """Log a warning, unless every file that is left out is plainly no data, or is one that the user excluded."""
    if notes:
        is_plain = all(note.what.endswith(("cards and markers", "binary", "by exclude")) for note in notes)
        line = "; ".join(f"{counted(note.count, note.unit)} {note.what} ({note.examples[0]})" for note in notes)
        logging.getLogger("lm_datamodule").log(logging.INFO if is_plain else logging.WARNING, "%s.", printable(line))


def encode_splits(
    inputs: Mapping[Split, Sequence[Input]], encoder: Encoder, context: OpenContext
) -> dict[Split, Encoded]:
    encoded = {split: Encoded.of(found, encoder, context.cache, context.runner) for split, found in inputs.items()}
    for split, indexed_corpus in encoded.items():
        if not indexed_corpus.corpus.size:
            counts = indexed_corpus.stats.counts
            fix = f"Check {'dataset' if inputs[split][0].name.startswith('dataset') else PATH_OPTIONS[split]}."
            if counts["dropped by transform"]:
                fix = f"transform dropped {counts['dropped by transform']:,} rows, by returning None or an empty list."
            elif counts["filtered"]:
                fix = f"filters left out {counts['filtered']:,} rows: loosen them."
            raise DataError(f"The {split} data ({inputs[split][0].name}) is empty. {fix}")
    return encoded
