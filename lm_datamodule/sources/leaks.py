"""The checks that no held-out file trains."""

import warnings
from collections.abc import Mapping, Sequence

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.base.storage import File, hash_file
from lm_datamodule.corpus.splits import Split
from lm_datamodule.reading.file_input import FileInput
from lm_datamodule.sources.opened import OpenSource, OpenSplit
from lm_datamodule.sources.source import Source


def refuse_leaks(source: Source, members: Mapping[str, OpenSource]) -> None:
    """No file that is named for validation or testing may train: in any member, under any name."""
    held_out = [
        (name, split, opened.collection)
        for name, member in members.items()
        for split, opened in member.splits.items()
        if opened.collection is not member.train.collection
    ]
    if not held_out:
        return
    trained = {
        digest: (name, file)
        for name, member in members.items()
        if source.trains_on(name)
        for file, digest in _known_contents(member.train)
    }
    for name, split, collection in held_out:
        for file, digest in collection.contents:
            digest = digest if digest in trained or members[name].train.groups else file
            if digest in trained:
                other, copy = trained[digest]
                raise _leak(
                    source.about(name, f"{file} is {split} data"),
                    source.about(other, f"the same content trains as {copy}"),
                )


def refuse_copies(streamed: Sequence[File], held_out: Mapping[Split, Sequence[FileInput]]) -> None:
    """A stream's files are not hashed, unless one has the size and the ending of a held-out file."""

    def ending(file: File) -> bytes:
        return file.read(max(0, file.size - 4096), file.size)

    for split, inputs in held_out.items():
        for own in inputs:
            for file in (file for file in streamed if file.size == own.size > 0):
                if ending(file) == ending(own.file) and hash_file(file) == own.digest:
                    raise _leak(f"{own.name} is {split} data", f"the same content trains as {file.name}")


def _leak(held_out: str, trained: str) -> ConfigError:
    return ConfigError(f"Evaluation would see training data: {held_out}, but {trained}. Leave it out of one.")


def _known_contents(train: OpenSplit) -> list[tuple[str, str]]:
    """A stream's files are not hashed, so only their names can show that another source holds one out."""
    return [(file, digest if train.groups is None else file) for file, digest in train.collection.contents]


def warn_of_unequal_splits(source: Source, members: Mapping[str, OpenSource]) -> None:
    """Members that share a file and hold out different fractions of it train on each other's held-out data.

    It is no error, since every way out changes the training rows, and so would stop a run from resuming.
    """
    if len(members) == 1:
        return
    holders: dict[str, tuple[str, list[float | None]]] = {}
    for name, member in members.items():
        held = [member.identity.get(option) for option in ("val_fraction", "test_fraction")]
        for file, digest in _known_contents(member.train):
            other, theirs = holders.setdefault(digest, (name, held))
            if theirs != held and source.trains_on(name if any(theirs) else other):
                warnings.warn(
                    f'Sources "{other}" and "{name}" both read {file}, but hold out different parts of it, so '
                    "evaluation sees training data. Give both a val_path, or neither, and likewise a test_path.",
                    stacklevel=2,
                )
                return
