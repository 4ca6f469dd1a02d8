"""The checks that no held-out file trains, for the sources that have no split keys: those are known by file alone."""

import warnings
from collections.abc import Mapping, Sequence

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.corpus.indexed_corpus import IndexedCorpus
from lm_datamodule.sources.opened import OpenSource
from lm_datamodule.sources.source import Source


def refuse_leaks(source: Source, members: Mapping[str, OpenSource], named: Sequence[tuple[str, IndexedCorpus]]) -> None:
    """No file that is named for evaluation may train, under any name. Each of `named` has its description."""
    if not named:
        return
    trained = {
        digest: (name, file)
        for name, member in members.items()
        if source.trains_on(name)
        for file, digest in member.train.indexed_corpus.contents
    }
    for description, indexed_corpus in named:
        for file, digest in indexed_corpus.contents:
            if digest in trained:
                other, copy = trained[digest]
                raise ConfigError(
                    f"Evaluation would see training data: {description.replace('{}', file)}, but "
                    f"{source.about(other, f'the same content trains as {copy}')}. Leave it out of one, or set "
                    "allow_overlap=True."
                )


def warn_of_unequal_splits(source: Source, members: Mapping[str, OpenSource]) -> None:
    """Members that share a file and hold out different fractions of it train on each other's held-out data.

    It is no error, since every way out changes the training rows, and so would stop a run from resuming.
    """
    if len(members) < 2:
        return
    holders: dict[str, tuple[str, list[float | None]]] = {}
    for name, member in members.items():
        held = [member.fingerprint.get(option) for option in ("val_fraction", "test_fraction")]
        for file, digest in member.train.indexed_corpus.contents:
            other, theirs = holders.setdefault(digest, (name, held))
            if theirs != held and source.trains_on(name if any(theirs) else other):
                warnings.warn(
                    f'Sources "{other}" and "{name}" both read {file}, but hold out different parts of it, so '
                    "evaluation sees training data. Give both a val_path, or neither, and likewise a test_path.",
                    stacklevel=2,
                )
                return
