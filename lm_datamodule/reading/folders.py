"""What a folder or a glob means: which of its files are data, and which split each is for."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.storage import File
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.file_names import NOT_TEXT, TABLE_FORMATS, TOKEN_EXTENSIONS, extensions
from lm_datamodule.reading.paths import Listing
from lm_datamodule.reading.split_names import named_split, splits_by_name

Wanted = Literal["text", "tables", "tokens", "any"]
"""What a source reads. "text" is plain text and tables, and with "any", `format` says how to read every file."""

_CARDS = re.compile(
    r"""( (?P<prose>readme|licen[cs]e|copying|notice|citation|changelog|authors|datasheet|(dataset|data)_card)
                ([-_.][a-z0-9.-]{1,12})?? (\.(md|txt|rst|cff|bib|html|pdf))?
             | (md5|sha1|sha256|check)sums?(\.txt)? | [^/]+\.(crc|md5|sha256)
             | _success | _(common_)?metadata | _(started|committed)_[^/]+
             | dataset_(infos?|dict)\.json | state\.json | cache-[0-9a-f]{16}[^/]*\.arrow
             | meta\.pkl | data\.yaml | thumbs\.db | desktop\.ini )$""",
    re.VERBOSE | re.IGNORECASE,
)
_PROSE = ("", ".md", ".txt", ".rst", ".cff", ".bib", ".html", ".pdf", ".0")
_BINARY = {*NOT_TEXT, ".ckpt", ".gif", ".jpeg", ".jpg", ".png", ".pt", ".pyc", ".safetensors", ".so", ".webp"}
_INDEXES = (".idx", ".ds.index", ".ds.loss", ".ds.metadata")
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|c|cc|cpp|cu|h|hpp|cs|java|kt|scala|go|rs|rb|php|pl|lua|r|jl|swift|sql"
    r"|sh|bash|bat|ps1|ya?ml|toml|cfg|ini|mk|cmake)$",
    re.IGNORECASE,
)
_TABLES_SHARE = 0.75  # of a folder's bytes. With more, it is a data set that has a script or some notes beside it


@dataclass
class Folder:
    """The files of a listing, sorted by what they are for."""

    splits: dict[Split, list[File]] = field(default_factory=dict)
    left_out: dict[str, list[File]] = field(default_factory=dict)
    """By the reason."""
    is_text: bool = False
    """Every file is a plain text document, whatever its extension."""

    def leave_out(self, reason: str, files: list[File], chosen: Sequence[bool]) -> list[File]:
        """Returns the others."""
        if any(chosen):
            self.left_out.setdefault(reason, []).extend(file for file, is_out in zip(files, chosen) if is_out)
        return [file for file, is_out in zip(files, chosen) if not is_out]


def read_folder(listing: Listing, wanted: Wanted, are_binary: Callable[[list[File]], list[bool]]) -> Folder:
    """`are_binary` looks into files. It is asked only about a folder that is not one of data."""
    folder, files = Folder(), listing.files
    kinds = {file.name: extensions(file.name)[0] for file in files}
    cards = {file.name for file in files if _is_card(listing.below(file), kinds[file.name])}
    others = [file for file in files if file.name not in cards]
    data = [file for file in others if _is_data(kinds[file.name], wanted)]
    if wanted == "text" and not _is_data_folder(listing, others, data, kinds):
        files = folder.leave_out("binary", files, [kinds[file.name] in _BINARY for file in files])
        files = folder.leave_out("binary", files, are_binary(files))
        if not others or any(file.name not in cards for file in files):
            _refuse_split_layout(listing, [file for file in files if file.name not in cards])
            folder.splits, folder.is_text = {"train": files}, True
            return folder
        folder = Folder()  # all its data is binary, which is for the reader to refuse

    data = data or others or listing.files
    names = [listing.below(file) for file in data]
    are_plain = [wanted == "text" and kinds[file.name] == ".txt" for file in data]
    splits = splits_by_name(names, are_plain)
    if all(are_plain) and not any(splits):  # a README among plain texts is one more of them
        texts = [file for file in listing.files if file.name in cards and kinds[file.name] in _PROSE]
        kept = {file.name for file in [*data, *folder.leave_out("binary", texts, are_binary(texts))]}
        data = [file for file in listing.files if file.name in kept]
        splits = [None] * len(data)
    for file, split in zip(data, splits):
        folder.splits.setdefault(split or "train", []).append(file)

    settled = {file.name for files in (data, *folder.left_out.values()) for file in files}
    rest = [
        f for f in listing.files if f.name not in settled and not (wanted == "tokens" and f.name.endswith(_INDEXES))
    ]
    rest = folder.leave_out("cards and markers", rest, [file.name in cards for file in rest])
    rest = folder.leave_out("binary", rest, [wanted != "tokens" and kinds[file.name] in _BINARY for file in rest])
    if rest:
        kind = "token files" if wanted == "tokens" else "tables"
        folder.left_out[f"not named as {kind}"] = rest
        warnings.warn(
            f"{len(rest):,} file(s) are not named as {kind} and are left out, such as {rest[0].name}. "
            "To read them too, set format. To silence this, use exclude.",
            stacklevel=2,
        )
    return folder


def _is_card(name: str, extension: str) -> bool:
    """A table is data even if it is called "license" or "authors"."""
    found = _CARDS.match(name, name.rfind("/") + 1)
    is_card = found is not None and (found["prose"] is None or extension in _PROSE)
    return is_card or "_temporary/" in name or "__MACOSX/" in name


def _is_data(extension: str, wanted: Wanted) -> bool:
    if wanted == "any":
        return extension not in _BINARY or extension in TOKEN_EXTENSIONS
    if wanted == "tokens":
        return extension in TOKEN_EXTENSIONS
    return extension in TABLE_FORMATS or (wanted == "text" and extension == ".txt")


def _is_data_folder(listing: Listing, files: list[File], data: list[File], kinds: dict[str, str]) -> bool:
    """For a source of text, which can also read a repository."""
    files = [file for file in files if kinds[file.name] not in _BINARY]
    if len(data) == len(files):
        return bool(data)
    # Repositories hold large JSON files too, so one counts only if it is named for a split.
    tables = (
        f for f in data if kinds[f.name] != ".txt" and (kinds[f.name] != ".json" or named_split(listing.below(f)))
    )
    return sum(file.size for file in tables) > _TABLES_SHARE * sum(file.size for file in files)


def _refuse_split_layout(listing: Listing, files: list[File]) -> None:
    """Such as wiki.train.raw beside wiki.test.raw. Source code such as train.py is no split."""
    named: dict[Split, list[File]] = {}
    for file in files:
        if (split := named_split(listing.below(file))) and not _CODE.search(file.name):
            named.setdefault(split, []).append(file)
    if "train" in named and len(named) > 1 and 2 * sum(map(len, named.values())) > len(files):
        raise several_splits(listing, named)


def several_splits(listing: Listing, splits: dict[Split, list[File]]) -> ConfigError:
    def paths(split: Split) -> str | list[str]:
        names = [file.name for file in splits[split]]
        prefix = os.path.commonprefix(names).rstrip("0123456789")
        if len(names) == 1:
            return names[0]
        return prefix + "*" if sum(file.name.startswith(prefix) for file in listing.files) == len(names) else names

    options: dict[Split, str] = {"train": "path", "val": "val_path", "test": "test_path"}
    fix = ", ".join(f"{option}={paths(split)!r}" for split, option in options.items() if split in splits)
    return ConfigError(
        f"{listing.label} holds files of several splits, which would all be used as one. Write {fix}. "
        "To use them all, put the path in a list."
    )
