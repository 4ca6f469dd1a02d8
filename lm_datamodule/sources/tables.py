"""The options of the sources that read the records of tables and data sets, and tokenize them."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from lm_datamodule.base.errors import ConfigError, DataError
from lm_datamodule.base.validation import refuse_marker
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.encoding.encoder import RecordEncoder
from lm_datamodule.reading.dataset import DatasetSplits, chosen_splits
from lm_datamodule.reading.dataset_folders import downloaded_files, is_a_download
from lm_datamodule.reading.filters import Filters
from lm_datamodule.reading.inputs import Input
from lm_datamodule.reading.picker import RecordRules
from lm_datamodule.reading.record_list import ListInput, RecordList
from lm_datamodule.reading.selection import Selection, SplitChoice
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.files import encode_splits
from lm_datamodule.sources.opened import OpenSource
from lm_datamodule.sources.split_rule import SplitRule
from lm_datamodule.sources.text_files import TextFileSource

_FEW_SPELLINGS = 10
_SPLITS = ("split", "val_split", "test_split")


@dataclass(frozen=True, repr=False, kw_only=True)
class TableSource(TextFileSource):
    """A source that can also read the records of tables and data sets."""

    has_split_keys = True

    dataset: Any = field(default=None, hash=False)
    """In place of `path`: a Hub name, a folder written by `save_to_disk`, a `datasets` object, or a list of dicts."""
    subset: str | None = None
    revision: str | None = None
    split: str | None = None
    """None means "train". An evaluation set has no such default."""
    val_split: str | None = None
    """None means the data set's own validation split, if it has one."""
    test_split: str | None = None
    filters: Annotated[Any, Sequence[Any] | None] = field(default=None, hash=False)
    """Keep the records that pass all of these, such as `[["score", ">=", 3]]`."""
    split_by: str | None = None
    """A column, such as a repository's name. Records with one value in it stay in one split."""
    allowed_special: Annotated[Any, Literal["all"] | Sequence[str] | None] = field(default=None, hash=False)
    """The special tokens whose spelling in the data becomes the token."""

    def __post_init__(self) -> None:
        if isinstance(self.dataset, Sequence) and not isinstance(self.dataset, str):
            object.__setattr__(self, "dataset", RecordList(self.dataset))
        super().__post_init__()

    def fingerprint(self) -> dict[str, Any]:
        allowed = self.allowed_special if self.allowed_special == "all" else sorted(set(self.allowed_special or ()))
        filters = self._rules.filters
        given = {"filters": filters and filters.plain(), "allowed_special": allowed, "split_by": self.split_by}
        return super().fingerprint() | {option: value for option, value in given.items() if value}

    def may_validate(self, val_fraction: float) -> bool:
        return self.has_named_splits or super().may_validate(val_fraction)

    @property
    def has_named_splits(self) -> bool:
        return self.dataset is not None and type(self.dataset).__name__ not in ("Dataset", "RecordList")

    def _check_location(self) -> None:
        refuse_marker(self.dataset, "The source's dataset", "source")
        if (self.path is None) == (self.dataset is None):
            ending = ". Give one of them." if self.path is None else ", and not both."
            raise ConfigError(f"{type(self).__name__} needs either path (files) or dataset{ending}")
        if self.dataset is None and self.revision is not None:
            raise ConfigError("revision goes with dataset. In a URL of the Hub, write it after the name and an @.")
        if isinstance(self.dataset, RecordList) and (named := list(self._changed("subset", "revision", *_SPLITS))):
            raise ConfigError(f"{named[0]} has no effect, since dataset is a list. Leave it out.")
        splits = [name for name in (self._split, self.val_split, self.test_split) if name is not None]
        if len(set(splits)) < len(splits) or (self.val_split and self.val_path) or (self.test_split and self.test_path):
            raise ConfigError("split, val_split and test_split must differ, and each split takes a name or a path.")

    @property
    def _split(self) -> str:
        return self.split or "train"

    @property
    def _rules(self) -> RecordRules:
        filters = Filters(self.filters) if self.filters else None
        return dataclasses.replace(super()._rules, filters=filters, split_by=self.split_by)

    def _split_rule(self, context: OpenContext) -> SplitRule:
        return SplitRule(self.split_by, is_rendered=context.conventions.split_keys == "rendered")

    @property
    def _corrections(self) -> dict[int, str]:
        """See `OpenSource.corrections`."""
        return {2: "a text that ends in EOS has come to get no second"} if self.allowed_special else {}

    def _with_notes(self, opened: OpenSource, selection: Selection) -> OpenSource:
        train, corrections = opened.train.indexed_corpus, self._corrections
        if isinstance(train, Encoded) and train.stats.counts["decoded"]:
            corrections = {1: "Json and ClassLabel columns have come to be decoded"} | corrections
        return super()._with_notes(dataclasses.replace(opened, corrections=corrections), selection)

    def _split_choice(self) -> SplitChoice:
        """With `dataset`, these options have already chosen the paths."""
        choice = SplitChoice(self.subset, self.split, self.val_split, self.test_split)
        return choice if self.dataset is None else SplitChoice()

    def _paths(self) -> dict[Split, Any]:
        if not is_a_download(self.dataset) or (files := downloaded_files(self.dataset, self.subset)) is None:
            return super()._paths()
        return self._paths_of_splits(files)

    def _paths_of_splits(self, files: Mapping[str, list[str]]) -> dict[Split, Any]:
        """From the files of each of a data set's own splits."""
        names = chosen_splits(self.dataset, list(files), self._split, self.val_split, self.test_split)
        return {split: files[name] for split, name in names.items()} | super()._paths()

    def _encode(self, encoder: RecordEncoder, context: OpenContext) -> tuple[dict[Split, Encoded], Selection]:
        selection = self._selection(context)
        with self._hashed_inputs(selection.files, selection, context, encoder) as found:
            inputs: dict[Split, Sequence[Input]] = dict(found)
            if isinstance(self.dataset, RecordList):
                inputs = {"train": [ListInput(self.dataset, self._rules)], **inputs}
            elif self.dataset is not None and "train" not in inputs:
                dataset = DatasetSplits(self.dataset, self.subset, self.revision, self._split)
                names = chosen_splits(dataset.label, dataset.names, self._split, self.val_split, self.test_split)
                for split, name in names.items():
                    if split not in inputs and (split == "train" or not context.is_eval_set):
                        inputs[split] = [dataset.input(name, encoder.columns, self._rules, context.cache.memo)]
            encoded = encode_splits(inputs, encoder, context)
        if self.allowed_special is None:
            check_spellings(encoded["train"])
        return encoded, selection


def check_spellings(encoded: Encoded) -> None:
    """Warn of documents that spell a special token, which may be about it. Refuse many, which are likely to mean it."""
    if not (count := encoded.stats.counts["spelt"]):
        return
    total = encoded.records_read
    problem = f"{count:,} of {total:,} documents spell a special token, such as {encoded.stats.spelt}."
    fix = 'Set allowed_special="all" to make those the tokens, or allowed_special=[] to keep them as text.'
    if count >= _FEW_SPELLINGS and 10 * count >= total:
        raise DataError(f"{problem} {fix}")
    warnings.warn(f"{problem} The model sees the spelling as ordinary text, and not the token. {fix}", stacklevel=2)
