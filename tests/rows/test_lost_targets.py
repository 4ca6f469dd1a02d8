"""The warning for examples that do not fit, against the targets that the batches have."""

import re
import warnings

import pytest

from lm_datamodule import QA, Chat, Pairs
from tests.support import PLAIN_CHAT, jsonl, module

RECORDS = [
    {"question": "q" * q, "answer": "a" * a, "rejected": "r" * r}
    for q, a, r in [(2, 3, 4), (3, 30, 2), (40, 5, 9), (4, 2, 25), (9, 9, 9)]
]


def opened(source, **options):
    """Its warnings, and the number of its targets."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = module(source, **options).train_dataloader()
    messages = [str(warning.message) for warning in caught if "do not fit" in str(warning.message)]
    return messages, sum(int((batch["targets"] >= 0).sum()) for batch in batches)


@pytest.mark.parametrize("overlong", ["cut", "truncate", "drop"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (QA, {}),
        (QA, {"train_on_question": True, "keep_end": True}),
        (Chat, {"prompt": "question", "completion": "answer", "chat_template": PLAIN_CHAT}),
        (Pairs, {"chosen": "answer"}),
        (Pairs, {"chosen": "answer", "pack": True}),
    ],
)
def test_it_gives_the_share_that_is_lost_and_the_least_seq_len_that_loses_none(kind, options, overlong):
    source = kind(jsonl("a.jsonl", RECORDS), overlong=overlong, **options)
    (message,), kept = opened(source, seq_len=20)
    needed = int(re.search(r"Set seq_len=(\d+) to keep them all", message)[1])
    messages, targets = opened(source, seq_len=needed)
    assert not messages and opened(source, seq_len=needed - 1)[0]
    assert f"loses {1 - kept / targets:.1%} of the targets of train" in message


def test_it_names_the_option_that_is_too_small():
    source = QA(jsonl("a.jsonl", RECORDS), val_path=jsonl("b.jsonl", [{"question": "x", "answer": "y" * 18}]))
    (message,), _ = opened(source, seq_len=99, eval_seq_len=10)
    assert "of the targets of val. Set eval_seq_len=20 to" in message
