"""What users are told of their examples. Each warning starts with the first file that it is about."""

import warnings
from collections.abc import Mapping, Sequence

from lm_datamodule.base.errors import counted
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.options import Options
from lm_datamodule.sources.opened import OpenSplit


def warn_of_flaws(splits: Mapping[Split, OpenSplit], options: Options) -> None:
    """Warn of the examples that do not fit a row, that have no loss, or whose answers are empty."""
    if unfit := [opened for opened in splits.values() if opened.truncated or opened.dropped > opened.unanswered]:
        counts = "; ".join(
            f"{split}: {opened.truncated:,} truncated, {opened.dropped - opened.unanswered:,} dropped"
            for split, opened in splits.items()
        )
        lengths = f"seq_len={options.seq_len}"
        lengths += f" or eval_seq_len={options.eval_seq_len}" if options.eval_seq_len else ""
        _warn(unfit, f"some examples do not fit {lengths} ({counts}). A larger seq_len keeps more.")
    if unanswered := [opened for opened in splits.values() if opened.unanswered]:
        count = sum(opened.unanswered for opened in unanswered)
        advice = "Check that each has a reply with loss, and that the sides of a pair differ."
        _warn(unanswered, f"{count:,} rows are dropped, since nothing in them has loss. {advice}")
    if empty := [opened for opened in splits.values() if opened.empty_answers]:
        count = sum(opened.empty_answers for opened in empty)
        _warn(empty, f"{count:,} answers are empty, which teaches a model to end at once.")


def warn_of_fields(corpora: Sequence[Encoded]) -> None:
    """Warn of empty questions, and of the keys inside messages that are not read."""
    for corpus in corpora:
        if count := corpus.stats.counts["empty questions"]:
            message = f"the question is empty in {counted(count, 'row')}. Check the column."
            warnings.warn(f"{corpus.contents[0][0]}: {message}", stacklevel=2)
    if keys := {key: corpus for corpus in corpora for key in corpus.stats.unread.get("key", ())}:
        warnings.warn(
            f"{next(iter(keys.values())).contents[0][0]}: these keys inside the messages are not read, by us or by "
            f"the template. To drop them with no warning, set ignore={list(keys)}.",
            stacklevel=2,
        )


def _warn(concerned: Sequence[OpenSplit], message: str) -> None:
    files = dict.fromkeys(opened.indexed_corpus.contents[0][0] for opened in concerned)
    warnings.warn(f"{', '.join(files)}: {message}", stacklevel=3)
