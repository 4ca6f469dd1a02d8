"""One rule decides the split of a record, in every kind of source."""

import re

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import xxhash

from lm_datamodule import QA, Chat, ConfigError, DataError, Pairs, Text, Tokenized
from tests.support import PLAIN_CHAT, jsonl, module, split_ids, text_of, write

SHARE = 0.2


def is_held_out(key):
    return xxhash.xxh3_64_intdigest(key.encode()) < SHARE * 2**64


def numbers(source, split):
    """Each record shows its number as <12>."""
    return set(map(int, re.findall(r"<(\d+)>", text_of(source, split, val_fraction=SHARE, seq_len=99_999))))


def chat(*turns, system=None):
    roles = ["user", "assistant"] * len(turns)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": content} for role, content in zip(roles, turns)]


def question(number):
    return f"Which is number <{number}>?"


def test_one_question_has_one_split_in_every_source_whatever_else_its_record_holds():
    records = (
        {
            "question": question(n),
            "answer": f"A{n}",
            "id": str(n),
            "messages": chat(question(n), f"B{n}", "More?", "No", system=f"Rule {n}"),
        }
        for n in range(150)
    )
    path, expected = jsonl("a.jsonl", records), {n for n in range(150) if is_held_out(question(n))}
    pairs = jsonl(
        "b.jsonl", ({"chosen": chat(question(n), "A"), "rejected": chat(question(n), "B")} for n in range(150))
    )
    for source in (
        QA(path),
        QA(path, template="{id}. {question} "),
        Text(path, column="question"),
        Text(path, template="{id}: {question} {answer}"),
        Chat(path, chat_template=PLAIN_CHAT),
        Chat(path, chat_template=PLAIN_CHAT, prompt="question", completion="answer"),
        Pairs(pairs, chat_template=PLAIN_CHAT),
        Pairs(path, prompt="question", chosen="answer", rejected="id"),
    ):
        assert numbers(source, "val") == expected and numbers(source, "train") == set(range(150)) - expected, source


def test_the_replies_to_one_prompt_stay_together():
    path = jsonl("a.jsonl", ({"messages": chat(question(n // 4), f"Reply {n}")} for n in range(400)))
    train, val = (numbers(Chat(path, chat_template=PLAIN_CHAT), split) for split in ("train", "val"))
    assert val and not train & val and len(train | val) == 100


def test_a_long_system_prompt_plays_no_part():
    path = jsonl("a.jsonl", ({"messages": chat(question(n), "A", system="Be so. " * 10_000)} for n in range(40)))
    assert numbers(Chat(path, chat_template=PLAIN_CHAT), "val") == {n for n in range(40) if is_held_out(question(n))}


@pytest.mark.parametrize(("sharing", "others", "is_divided"), [(31, 30, True), (100, 900, True), (99, 300, False)])
def test_a_key_that_very_many_records_share_says_nothing(sharing, others, is_divided):
    turns = [("Hello", "Hi", question(n), "A") if n < sharing else (question(n), "A") for n in range(sharing + others)]
    val = numbers(
        Chat(jsonl("a.jsonl", ({"messages": chat(*texts)} for texts in turns)), chat_template=PLAIN_CHAT), "val"
    )
    assert (0 < len(val & set(range(sharing))) < sharing / 2) == is_divided
    assert val - set(range(sharing)) == {n for n in range(sharing, len(turns)) if is_held_out(question(n))}


def test_documents_with_one_long_opening_are_divided_too():
    path = jsonl("a.jsonl", ({"text": "Licence. " * 8000 + f"<{n}>"} for n in range(100)))
    assert 5 < len(numbers(Text(path), "val")) < 40


def test_tokenized_rows_go_by_their_prompt_if_they_have_one():
    def held_out(hidden):
        rows = [[1000 + n // 4] * 3 + [n] for n in range(400)]
        path = jsonl("a.jsonl", ({"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]} for ids in rows))
        train, val = (set(split_ids(Tokenized(path), split, val_fraction=SHARE)[::4]) for split in ("train", "val"))
        return val, train & val

    assert held_out(3)[0] and not held_out(3)[1]
    assert held_out(1)[1]


def repositories(count, each):
    return [{"text": question(n), "answer": "A", "meta": {"repo": n // each}} for n in range(count * each)]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "dataset"])
def test_split_by_keeps_the_records_of_one_value_together(kind):
    records = repositories(20, 3)
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    places = {"jsonl": jsonl("a.jsonl", records), "parquet": "a.parquet"}
    place = {"path": places[kind]} if kind in places else {"dataset": datasets.Dataset.from_list(records)}
    expected = {n for n in range(60) if is_held_out(str(n // 3))}
    for source in (Text(**place, split_by="meta.repo"), QA(**place, question="text", split_by="meta.repo")):
        assert numbers(source, "val") == expected and numbers(source, "train") == set(range(60)) - expected


def test_split_by_may_leave_no_split_empty_and_the_advice_works():
    source = Text(jsonl("a.jsonl", repositories(4, 30)), split_by="meta.repo")
    with pytest.raises(
        DataError, match='"meta.repo" leaves the val split empty, since the column has 4 values'
    ) as caught:
        module(source, val_fraction=1e-6)
    advised = float(re.search(r"val_fraction=([\d.]+\d)", str(caught.value))[1])
    assert text_of(source, "val", val_fraction=advised).count("|") == 30
    with pytest.raises(DataError, match="leaves the train split empty"):
        module(source, val_fraction=0.9999)


def test_split_by_needs_a_value_in_every_row():
    path = jsonl("a.jsonl", [{"text": "One", "repo": "a"}, {"text": "Two", "repo": None}])
    with pytest.raises(DataError, match='a.jsonl, line 2: "repo" is null'):
        module(Text(path, split_by="repo"))
    with pytest.raises(DataError, match='line 1: there is no column "task"'):
        module(Text(path, split_by="task"))
    with pytest.raises(ConfigError, match="split_by='repo' has no effect"):
        module(Text(write("a.txt", "Some text"), split_by="repo"))
