"""The options of the sources that read text, and the inputs that they name."""

import contextlib
import dataclasses
import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from lm_datamodule.base.errors import ConfigError, DataError, quoted_option
from lm_datamodule.base.hashing import content_key
from lm_datamodule.base.storage import File
from lm_datamodule.base.validation import OBJECT_MARKER, refuse_marker
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.encoder import Encoder
from lm_datamodule.reading.code_hash import code_hash
from lm_datamodule.reading.file_input import Document, FileInput
from lm_datamodule.reading.file_names import BINARY_TABLES, NOT_TEXT, TABLE_FORMATS, Format, extensions
from lm_datamodule.reading.first_bytes import head_of, is_json_lines
from lm_datamodule.reading.folders import Wanted
from lm_datamodule.reading.picker import RecordRules
from lm_datamodule.reading.selection import Selection
from lm_datamodule.reading.transform import Transform
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.downloads import Downloads
from lm_datamodule.sources.files import FileSource
from lm_datamodule.sources.opened import OpenSource

_SAMPLED_FILES = 9


@dataclass(frozen=True, repr=False, kw_only=True)
class TextFileSource(FileSource):
    """A source whose files hold text."""

    can_stream: ClassVar[bool] = False

    format: Format | None = None
    """For files whose extension misleads."""
    on_error: Literal["error", "skip"] = "error"
    """With "skip", bad records and files are left out and counted."""
    transform: Annotated[Any, Callable | str | None] = None
    """A function from a record to a record, a list of them or None. Or its import path."""
    transform_version: Annotated[Any, str | int | None] = None
    """With this, the function is called again only when the version, its code or the data changes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_marker(self.transform, "The source's transform", "source")
        if self.transform is None and self.transform_version is not None:
            raise ConfigError("transform_version goes with transform. Give that too, or leave this out.")
        _ = self._rules  # which imports the transform, and checks the filters

    def as_hparams(self) -> dict[str, Any]:
        """Even an import path is not stored, since loading the checkpoint would then run code that it names."""
        return super().as_hparams() | ({} if self.transform is None else {"transform": OBJECT_MARKER})

    @property
    def _rules(self) -> RecordRules:
        version = None if self.transform_version is None else str(self.transform_version)
        transform = None if self.transform is None else Transform(_function(self.transform), version)
        subclasses = [kind for kind in type(self).__mro__[:-1] if not kind.__module__.startswith("lm_datamodule.")]
        code = (
            content_key(list(map(functools.partial(code_hash, with_globals=True), subclasses))) if subclasses else None
        )
        return RecordRules(on_error=self.on_error, transform=transform, subclass=code)

    @property
    def _reads_texts_as_records(self) -> bool:
        return self.transform is not None

    @property
    def _needs_tables(self) -> bool:
        return False

    @property
    def _document(self) -> Document:
        return "file"

    def _selection(self, context: OpenContext) -> Selection:
        wanted: Wanted = "tables" if self._needs_tables else "text"
        if self.format is not None:
            wanted = "plain text" if self.format == "text" else "any"
        selection = self._select(context, wanted, self._take_whole, skips=self.on_error == "skip")
        names = (file.name for files in selection.files.values() for file in files)
        selection.formats = {name: "text" if name in selection.as_text else self._format_of(name) for name in names}
        self._check_formats(selection, context)
        return selection

    def _check_formats(self, selection: Selection, context: OpenContext) -> None:
        """Options that cannot work are refused before any file is read whole."""
        formats = selection.formats
        if self.format is None:
            for files in selection.files.values():
                _refuse_misnamed_tables([file for file in files if formats[file.name] == "text" and file.size], context)
        for option, reason in self._without_effect(selection).items():
            if getattr(self, option) != getattr(type(self), option):
                raise ConfigError(f"{option}={getattr(self, option)!r} has no effect, since {reason}")

    def _input_maker(self, selection: Selection, is_streamed: bool = False) -> Callable[[File, str], FileInput]:
        """From a file and its digest."""
        rules, document = dataclasses.replace(self._rules, is_streamed=is_streamed), self._document
        return lambda file, digest: FileInput(
            file, digest, selection.formats[file.name], self.encoding, rules, document, selection.paths.get(file.name)
        )

    @contextlib.contextmanager
    def _hashed_inputs(
        self, files: Mapping[Split, list[File]], selection: Selection, context: OpenContext, encoder: Encoder | None
    ) -> Iterator[dict[Split, list[FileInput]]]:
        """Encode them inside this block, while the downloads of the remote ones are still there."""
        as_input = self._input_maker(selection)
        encoder = encoder if self.transform is None else None  # a transform cannot fork from the threads that download
        with Downloads(
            context, as_input, encoder, suggests_streaming=self.can_stream and not self.is_streamed
        ) as found:
            yield {split: found.inputs(of_a_split) for split, of_a_split in files.items()}

    def _with_notes(self, opened: OpenSource, selection: Selection) -> OpenSource:
        idle = list(self._without_effect(selection))
        if self.transform is not None:  # it may make equal documents of records whose keys differ
            fingerprint = opened.fingerprint | {"transform": True}
            opened = dataclasses.replace(opened, fingerprint=fingerprint, may_overlap_itself=True)
        return super()._with_notes(dataclasses.replace(opened, idle_options=idle), selection)

    def _without_effect(self, selection: Selection) -> dict[str, str]:
        """The options that do nothing to these files, each with the reason and the fix."""
        is_stored_as_text = any(format not in BINARY_TABLES for format in selection.formats.values())
        idle = {} if is_stored_as_text else {"encoding": "Parquet and data sets are always UTF-8. Leave it out."}
        return idle if selection.files else idle | {"format": "there are no files. Leave it out."}

    def _format_of(self, name: str) -> Format:
        if self.format is not None:
            return self.format
        if (extension := extensions(name)[0]) in NOT_TEXT:
            raise DataError(
                f"{name} is not text, JSON, CSV or Parquet. Convert it, or leave it out with exclude. "
                "Token files are for Shards. If only the name is wrong, set format."
            )
        return TABLE_FORMATS.get(extension, "text")

    def _take_whole(self, files: list[File]) -> list[File]:
        kinds = [extensions(file.name)[0] for file in files]
        odd = [file.name for file, kind in zip(files, kinds) if kind not in (*TABLE_FORMATS, ".txt") and file.size]
        if odd and self.format is None and any(kind in TABLE_FORMATS for kind in kinds):
            warnings.warn(
                f"{len(odd)} file(s) beside the tables are read as plain text, such as {odd[0]}. "
                "If they are not data, leave them out with exclude.",
                stacklevel=2,
            )
        return files


def _function(transform: Any) -> Any:
    try:
        function = pkgutil.resolve_name(transform) if isinstance(transform, str) else transform
    except (ImportError, AttributeError, ValueError) as error:
        problem = f"transform={quoted_option(transform)} cannot be imported ({type(error).__name__})."
        raise ConfigError(f'{problem} Write it like "my_module.clean", and put that module on PYTHONPATH.') from error
    if not callable(function):
        raise ConfigError(f"transform={quoted_option(transform)} is no function. Name one that takes a record.")
    return function


def _refuse_misnamed_tables(files: Sequence[File], context: OpenContext) -> None:
    """Where most of the plain text is JSONL, as in a folder of wiki_00 and wiki_01. A sample will do to see that."""
    sample = files[:: len(files) // _SAMPLED_FILES + 1]
    found = context.cache.memo.about(sample, "is JSONL", lambda file: is_json_lines(head_of(file)))
    rows = [file for file, is_rows in zip(sample, found) if is_rows]
    if 2 * sum(file.size for file in rows) > sum(file.size for file in sample) and 2 * len(rows) >= len(sample):
        raise DataError(
            f'{rows[0].name} looks like JSONL, but would be read as plain text. Set format="jsonl" to read its rows, '
            'or format="text" to train on the JSON itself.'
        )
