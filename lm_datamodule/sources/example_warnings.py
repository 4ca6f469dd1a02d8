"""What users are told of their examples. Each warning starts with the first file that it is about."""

import warnings
from collections.abc import Mapping, Sequence

from lm_datamodule.base.errors import counted
from lm_datamodule.corpus.splits import Split
from lm_datamodule.encoding.encoded import Encoded
from lm_datamodule.options import Options
from lm_datamodule.sources.opened import OpenSplit

_TOLERATED_FACTOR = 1.5


def warn_of_flaws(splits: Mapping[Split, OpenSplit], options: Options) -> None:
    """Warn of the examples that do not fit a row, that have no loss, or whose answers are empty."""
    if unfit := [opened for opened in splits.values() if opened.truncated or opened.dropped > opened.unanswered]:
        counts = "; ".join(
            f"{split}: {opened.truncated:,} truncated, {opened.dropped - opened.unanswered:,} dropped"
            for split, opened in splits.items()
        )
        lengths = f"seq_len={options.seq_len}"
        lengths += f" or eval_seq_len={options.eval_seq_len}" if options.eval_seq_len else ""
        losses = []
        needed: dict[str, int] = {}
        for split, opened in splits.items():
            if opened.seq_len_needed and opened.targets:
                losses.append(f"{_percent(opened.lost_targets / opened.targets)} of the targets of {split}")
                option = "eval_seq_len" if options.eval_seq_len and split != "train" else "seq_len"
                needed[option] = max(needed.get(option, 0), opened.seq_len_needed)
        fix = " and ".join(f"{option}={length}" for option, length in needed.items())
        lost = f"That loses {' and '.join(losses)}. Set {fix} to keep them all."
        _warn(unfit, f"some examples do not fit {lengths} ({counts}). {lost}")
    if unanswered := [opened for opened in splits.values() if opened.unanswered]:
        count = sum(opened.unanswered for opened in unanswered)
        advice = "Check that each has a reply with loss, and that the sides of a pair differ."
        _warn(unanswered, f"{count:,} rows are dropped, since nothing in them has loss. {advice}")
    if empty := [opened for opened in splits.values() if opened.empty_answers]:
        count = sum(opened.empty_answers for opened in empty)
        _warn(empty, f"{count:,} answers are empty, which teaches a model to end at once.")


def warn_of_repeated_history(train: OpenSplit) -> None:
    """Warn where a template divides chats into far more tokens than they have with their history kept."""
    encoded = train.indexed_corpus
    assert isinstance(encoded, Encoded)
    factor = encoded.corpus.size / max(1, encoded.corpus.size - encoded.stats.counts["repeated tokens"])
    if factor > _TOLERATED_FACTOR:
        _warn(
            [train],
            f"the template rewrites history, so chats are divided into examples that have about {factor:.1f} times the "
            "tokens. Set share_prefixes=True with pack=True, for the same loss with what they share computed once. Or "
            'set history="kept", for one example a chat, whose contexts are not quite a server\'s.',
        )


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


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _warn(concerned: Sequence[OpenSplit], message: str) -> None:
    files = dict.fromkeys(opened.indexed_corpus.contents[0][0] for opened in concerned)
    warnings.warn(f"{', '.join(files)}: {message}", stacklevel=3)
