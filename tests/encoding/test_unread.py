"""Every field of a chat, a pair or a tokenized record is read, refused or named."""

import copy
import json
import random
import string
import warnings

import datasets
import pytest

from lm_datamodule import Chat, DataError, Pairs, Tokenized
from tests.encoding.test_forms import TEMPLATE, marked
from tests.support import jsonl, module, plain

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "Tide?"}]},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "High"},
    {"role": "assistant", "content": [{"type": "text", "text": "High."}]},
]
REPLY = [{"role": "assistant", "content": "No."}]
VALID = [
    (Chat, {"messages": TURNS, "tools": [TOOL], "chat_template_kwargs": {}}),
    (Chat, {"prompt": "Tide?", "completion": TURNS[-1:]}),
    (Chat, {"instruction": "Tide?", "output": "High."}),
    (Pairs, {"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": REPLY}),
    (Pairs, {"prompt": "Tide?", "chosen": "High.", "rejected": "No."}),
    (Tokenized, {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}),
]
KNOWN_ELSEWHERE = ["history", "input", "output", "conversations", "question", "text", "value", "args"]
KNOWN_ELSEWHERE += ["image_url", "loss_masks", "Channel", "numTools"]
VALUES = [2, -0.5, "some text", ["a", "b"], {"a": 1}]


def outcome(kind, record, form="jsonl", **options):
    """The batches, and all that the user is told."""
    options |= {} if kind is Tokenized else {"chat_template": TEMPLATE}
    where = (
        {"path": jsonl("a.jsonl", [record])} if form == "jsonl" else {"dataset": datasets.Dataset.from_list([record])}
    )
    if form == "parquet":
        where.pop("dataset").to_parquet(where.setdefault("path", "a.parquet"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = module(kind(**where, **options), seq_len=400)
        return plain(data.train_dataloader()), f"{data.summary()} {[str(warning.message) for warning in caught]}"


def mappings_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from mappings_in(inner)


@pytest.mark.parametrize("seed", range(6))
def test_a_key_that_is_added_anywhere_changes_the_result_is_refused_or_is_named(seed):
    rng, (kind, record) = random.Random(seed), VALID[seed]
    before, told = outcome(kind, record)
    assert "not read" not in told
    for _ in range(25):
        place = rng.choice(list(mappings_in(changed := json.loads(json.dumps(record)))))
        key = rng.choice([*KNOWN_ELSEWHERE, *["".join(rng.choices(string.ascii_lowercase, k=7))] * 6])
        if key in place:
            continue
        place[key] = rng.choice(VALUES)
        try:
            after, told = outcome(kind, changed)
        except DataError:
            continue
        assert after != before or f"not read: {key.lower()}" in told.lower(), changed


@pytest.mark.parametrize("form", ["jsonl", "parquet", "data set"])
@pytest.mark.parametrize(("kind", "record"), VALID[2::2] + VALID[5:])
def test_a_column_that_may_bear_on_the_loss_is_refused_until_it_is_used_or_ignored(kind, record, form):
    expected, _ = outcome(kind, record, form)
    with pytest.raises(
        DataError, match=r"1: the column 'image_urls' holds .* transform, .* carry, .* ignore=\['image_urls'\]"
    ):
        outcome(kind, given := record | {"image_urls": ["a.png"], "id": 7}, form)
    found, told = outcome(kind, given, form, ignore=["image_urls"])
    assert found == expected and "1 column not read: id" in told
    assert outcome(kind, given, form, carry=["image_urls"])[0][0]["image_urls"] == [["a.png"]]
    assert outcome(kind, record | {"tool": "x"}, form, filters=[["tool", "==", "x"]], transform=dict)[0] == expected
    assert outcome(kind, record | {"images": [], "mask": None, "special_tokens_mask": [0]}, form)[0] == expected


def test_an_option_of_none_turns_a_column_off():
    record = {"instruction": "Tide?", "output": "High.", "functions": [TOOL], "system_prompt": "Be brief."}
    assert "not read" not in outcome(Chat, record, tools=None, system=None)[1]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"channel": "analysis"}, "the key 'channel' holds 'analysis'"),
        ({"weight": -1}, "is a weight other than 0 or 1"),
    ],
)
def test_a_key_of_a_message_that_may_bear_on_the_loss_is_refused(extra, message):
    record = {"messages": [TURNS[0], REPLY[0] | extra]}
    with pytest.raises(DataError, match=message):
        outcome(Chat, record)
    assert marked(Chat, record, ignore=list(extra)) == ["user:Tide?|assistant:[No.|]"]


def test_other_keys_of_messages_get_one_warning_unless_the_template_reads_them():
    record = copy.deepcopy({"messages": [TURNS[0] | {"mood": "calm", "time": 3}, REPLY[0]]})
    with pytest.warns(UserWarning, match=r"ignore=\['time'\]") as caught:
        module(Chat(dataset=[record], chat_template="{{ messages[0].mood }}" + TEMPLATE), seq_len=64)
    assert len(caught) == 1
