import random

import pytest
import xxhash

from lm_datamodule import QA, Chars, DataError, Text
from tests.support import counting, jsonl, module, split_ids, text_of, write


def documents(path, split, **options):
    return text_of(Text(path, **options.pop("source", {})), split, **options).split("|")[:-1]


def test_a_hash_of_the_text_decides():
    rng = random.Random(0)
    for _ in range(5):
        texts = [f"doc {rng.randrange(400)}" for _ in range(rng.randint(100, 600))]
        val, test = rng.uniform(0.1, 0.3), rng.uniform(0.1, 0.3)
        path = jsonl("a.jsonl", ({"text": text} for text in texts))

        def split_of(text, val=val, test=test):
            place = xxhash.xxh3_64_intdigest(text.encode()) / 2**64
            return "val" if place < val else "test" if place >= 1 - test else "train"

        for split in ("train", "val", "test"):
            options = {
                "val_fraction": val,
                "test_fraction": test,
                "seed": rng.randrange(9),
                "seq_len": rng.randint(1, 9),
            }
            assert documents(path, split, **options) == [text for text in texts if split_of(text) == split]


def test_adding_data_moves_nothing():
    small, large = (jsonl(f"{n}.jsonl", ({"text": f"doc {i}"} for i in range(n))) for n in (200, 400))
    before = documents(small, "val", val_fraction=0.1)
    assert documents(large, "val", val_fraction=0.1)[: len(before)] == before != []


def test_a_tiny_fraction_still_holds_out_a_target():
    path = jsonl("a.jsonl", ({"text": f"doc {i}"} for i in range(100)))
    val, test = (documents(path, split, val_fraction=1e-9, test_fraction=1e-9) for split in ("val", "test"))
    assert len(val) == len(test) == 1 and val != test
    assert split_ids(counting(50), "val", val_fraction=1e-9, test_fraction=1e-9) == [46, 47]
    assert split_ids(counting(50), "test", val_fraction=1e-9, test_fraction=1e-9) == [48, 49]


def test_the_tail_is_held_out_of_token_streams_and_of_few_documents():
    shares = {"val_fraction": 0.25, "test_fraction": 0.25}
    assert [split_ids(counting(12), split, **shares) for split in ("train", "val", "test")] == [
        [0, 1, 2, 3, 4, 5],
        [6, 7, 8],
        [9, 10, 11],
    ]
    assert text_of(Text(write("a.txt", "abcdefg")), "val", val_fraction=0.25) == "g|"


def test_a_question_decides_whatever_its_answers():
    path = jsonl("a.jsonl", ({"question": f"q{i % 30}", "answer": f"a{i}"} for i in range(90)))
    train, val = (text_of(QA(path), split, val_fraction=0.3, seq_len=20).split("|")[:-1] for split in ("train", "val"))
    assert len(val) % 3 == 0 and len(train) + len(val) == 90 and val
    assert not {text.split()[0] for text in train} & {text.split()[0] for text in val}


def test_fraction_keeps_the_first_training_documents_and_leaves_validation_alone():
    path = jsonl("a.jsonl", ({"text": f"doc {i}"} for i in range(200)))
    train, val = (documents(path, split, val_fraction=0.1) for split in ("train", "val"))
    assert documents(path, "train", val_fraction=0.1, source={"fraction": 0.5}) == train[: len(train) // 2]
    assert documents(path, "train", val_fraction=0.1, source={"max_documents": 3}) == train[:3]
    assert documents(path, "val", val_fraction=0.1, source={"fraction": 0.5}) == val


def test_fraction_counts_tokens_where_documents_are_unknown():
    assert split_ids(counting(100, fraction=0.29)) == list(range(29))
    assert text_of(Chars(write("a.txt", "abcdefghij"), fraction=0.55)) == "abcde"
    with pytest.raises(DataError, match="keeps none of the 1 training documents"):
        module(Text("a.txt", fraction=0.5))


def test_a_source_with_its_own_validation_loses_nothing_to_val_fraction():
    source = Text(write("a.txt", "abcdefgh"), val_path=write("b.txt", "xyz"))
    assert [text_of(source, split, val_fraction=0.5) for split in ("train", "val")] == ["abcdefgh|", "xyz|"]
