"""The options that sources share, and the inputs that they name."""

import codecs
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import Annotated, Any

from lm_datamodule.base import urls
from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.storage import File
from lm_datamodule.base.validation import refuse_marker, storable
from lm_datamodule.corpus.splits import Split, SplitFractions
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.encoder import Encoder
from lm_datamodule.reading.columns import Columns
from lm_datamodule.reading.dataset import DatasetSplits
from lm_datamodule.reading.file_names import Format, extensions
from lm_datamodule.reading.inputs import FileInput, Input, formats_of
from lm_datamodule.reading.paths import Select, find_files, refuse_shared_files
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.source import SingleSource

# OmegaConf refuses a dataclass that has such a union, and hydra.utils.instantiate passes its arguments through it.
Paths = Annotated[Any, str | PathLike[str] | Sequence[str | PathLike[str]] | None]

PATH_OPTIONS: dict[Split, str] = {"train": "path", "val": "val_path", "test": "test_path"}


@dataclass(frozen=True, repr=False)
class FileSource(SingleSource):
    """The options of every source that reads files."""

    path: Paths = None
    """A file, folder, glob, URL or list of them."""
    _: KW_ONLY
    val_path: Paths = None
    test_path: Paths = None
    fraction: float = 1.0
    """Keep this first part of the training documents, or of the tokens where documents are unknown."""
    max_documents: int | None = None
    """Keep at most this many training documents."""
    encoding: str = "utf-8"
    """Of text files."""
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
            raise ConfigError(f'encoding={self.encoding!r} is not a text encoding. Try "utf-8" or "cp1252".') from None
        self._check_location()

    def __repr__(self) -> str:
        values = self._without_credentials()
        changed = (f.name for f in dataclasses.fields(self) if values[f.name] != f.default)
        return f"{type(self).__name__}({', '.join(f'{name}={values[name]!r}' for name in changed)})"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"encoding": codecs.lookup(self.encoding).name.removesuffix("-sig")}

    def as_hparams(self) -> dict[str, Any]:
        return {option: storable(value) for option, value in self._without_credentials().items()}

    def _without_credentials(self) -> dict[str, Any]:
        values = self.as_mapping()
        for option in PATH_OPTIONS.values():
            if (paths := values[option]) is not None:
                values[option] = urls.redact(paths) if isinstance(paths, str) else list(map(urls.redact, paths))
        return values | {"storage_options": self.storage_options and urls.public_options(self.storage_options)}

    def may_validate(self, val_fraction: float) -> bool:
        return val_fraction > 0 or self.val_path is not None

    def _check_location(self) -> None:
        if self.path is None:
            raise ConfigError(f"{type(self).__name__} needs a path: a file, folder, glob or URL.")

    def _files(self, context: OpenContext, select: Select = list) -> dict[Split, list[File]]:
        files = {
            split: find_files(self._resolve(paths), option, self.storage_options, str(context.cache.root), select)
            for split, option in PATH_OPTIONS.items()
            if (paths := getattr(self, option)) is not None
        }
        refuse_shared_files({PATH_OPTIONS[split]: found for split, found in files.items()})
        return files

    def _resolve(self, paths: Any) -> Any:
        return paths

    def _fractions(self, context: OpenContext, own_splits: Mapping[Split, Any]) -> SplitFractions:
        val = 0.0 if "val" in own_splits else context.options.val_fraction
        test = 0.0 if "test" in own_splits else context.options.test_fraction
        return SplitFractions(float(val), float(test), float(self.fraction), self.max_documents)


@dataclass(frozen=True, repr=False, kw_only=True)
class TextFileSource(FileSource):
    """A source whose files hold text."""

    format: Format | None = None
    """For files whose extension misleads."""

    def _file_inputs(self, context: OpenContext) -> dict[Split, list[FileInput]]:
        return {
            split: file_inputs(files, self.format, self.encoding, context)
            for split, files in self._files(context).items()
        }


@dataclass(frozen=True, repr=False, kw_only=True)
class TableSource(TextFileSource):
    """A source that can also read the rows of tables and data sets."""

    dataset: Any = field(default=None, hash=False)
    """In place of `path`: a Hub name, a folder written by `save_to_disk`, or a `datasets` object."""
    subset: str | None = None
    revision: str | None = None
    split: str = "train"
    val_split: str | None = None
    """None means the data set's own validation split, if it has one."""
    test_split: str | None = None

    def may_validate(self, val_fraction: float) -> bool:
        has_splits = self.dataset is not None and type(self.dataset).__name__ != "Dataset"
        return has_splits or super().may_validate(val_fraction)

    def _check_location(self) -> None:
        refuse_marker(self.dataset, "The source's dataset", "source")
        if (self.path is None) == (self.dataset is None):
            raise ConfigError(f"{type(self).__name__} needs either path (files) or dataset, and not both.")
        named = [option for option in ("subset", "revision", "val_split", "test_split") if getattr(self, option)]
        if self.dataset is None and (named := named + ["split"] * (self.split != TableSource.split)):
            raise ConfigError(f"{named[0]} goes with dataset. For files, use path, val_path and test_path.")
        splits = [name for name in (self.split, self.val_split, self.test_split) if name is not None]
        if len(set(splits)) < len(splits) or (self.val_split and self.val_path) or (self.test_split and self.test_path):
            raise ConfigError("split, val_split and test_split must differ, and each split takes a name or a path.")

    def _inputs(self, context: OpenContext, columns: Columns) -> Mapping[Split, Sequence[Input]]:
        inputs: dict[Split, Sequence[Input]] = {**self._file_inputs(context)}
        if self.dataset is not None:
            dataset = DatasetSplits(self.dataset, self.subset, self.revision, self.split)
            own = None if (found := dataset.validation_name()) in (self.split, self.test_split) else found
            names: dict[Split, str | None] = {
                "train": self.split,
                "val": self.val_split or own,
                "test": self.test_split,
            }
            for split, name in names.items():
                if name is not None and split not in inputs:
                    inputs[split] = [dataset.input(name, columns, context.cache.memo)]
        return inputs


def file_inputs(files: Sequence[File], format: Format | None, encoding: str, context: OpenContext) -> list[FileInput]:
    formats = formats_of(files, format)
    digests = context.cache.memo.digests(files, context.runner)
    return [
        FileInput(file, digest, found, extensions(file.name)[1], encoding)
        for file, digest, found in zip(files, digests, formats)
    ]


def encode_splits(
    inputs: Mapping[Split, Sequence[Input]], encoder: Encoder, context: OpenContext
) -> dict[Split, Encoded]:
    encoded = {split: Encoded(found, encoder, context.cache, context.runner) for split, found in inputs.items()}
    for split, collection in encoded.items():
        if not collection.corpus.size:
            raise DataError(f"The {split} data ({inputs[split][0].name}) is empty. Check {PATH_OPTIONS[split]}.")
    return encoded
