"""`transform`, `transform_version`, and a list as `dataset`."""

import csv
import functools
import gzip
import json
import os
import pickle
import random
import re
import time
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from lm_datamodule import (
    QA,
    Chars,
    Chat,
    ConfigError,
    DataError,
    LMDataModule,
    Mix,
    Pairs,
    ResumeError,
    Text,
    Tokenized,
)
from lm_datamodule.encoding.documents import DocumentEncoder
from tests.support import PLAIN_CHAT, byte_tokenizer, jsonl, module, plain, rows, spelt, split_ids, text_of, write
from tests.training import fit

RECORDS = [{"body": "ab", "n": 1}, {"body": "cd", "n": 2}, {"body": "ef", "n": 3}]
calls = []


def repeated(record):
    """Drops the record with n = 2, and makes three of the next."""
    calls.append(record)
    return None if int(record["n"]) == 2 else [{"text": record["body"].upper()}] * int(record["n"])


def shouted(record):
    record["text"] = record["text"].upper()
    return record


def same(record):
    return record


@pytest.fixture(autouse=True)
def no_calls():
    calls.clear()


def saved(form):
    """The options of a source that reads `RECORDS` in this form."""
    if form in ("list", "data set"):
        return {"dataset": RECORDS if form == "list" else datasets.Dataset.from_list(RECORDS)}
    path = f"a.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), path)
    elif form == "csv":
        with open(path, "w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["An export"], ["body", "n"], *(r.values() for r in RECORDS)])
    elif form == "json":
        write(path, json.dumps({"version": 1, "data": RECORDS}))
    else:
        lines = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
        write(path, gzip.compress(lines) if form.endswith("gz") else lines)
    return {"path": path}


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "json", "csv", "parquet", "data set", "list"])
def test_it_is_given_every_column_and_may_drop_and_add_records(form):
    source = Text(**saved(form), transform=repeated)
    assert text_of(source) == "AB|EF|EF|EF|" and [list(record) for record in calls] == [["body", "n"]] * 3
    summary = str(module(source).summary())
    assert "1 row dropped by transform" in summary and "2 rows added by transform" in summary


def test_it_runs_after_the_filters():
    assert text_of(Text(**saved("jsonl"), transform=repeated, filters=[["n", "<", 2]])) == "AB|" and len(calls) == 1


def test_a_list_is_copied_and_is_in_no_checkpoint():
    records = [{"text": "ab"}, {"text": "${cd}"}]
    source = Text(dataset=records, transform=shouted)
    records.append({"text": "added"})
    assert text_of(source) == "AB|${CD}|" and records[0] == {"text": "ab"}
    assert text_of(Text(dataset=records)) == "ab|${cd}|added|" and "added" not in str(
        module(Text(dataset=records)).hparams
    )
    with pytest.raises(DataError, match="dataset, row 2: there is no column"):
        module(Text(dataset=[{"text": "a"}, {"txt": "b"}]))
    with pytest.raises(ConfigError, match="Give it dicts, or name files with path"):
        Text(dataset=["a.jsonl"])


@pytest.mark.parametrize(
    ("document", "expected"), [("file", "a.txt:x\ny|a.txt:z|"), ("line", "a.txt:x|a.txt:y|a.txt:z|")]
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_text_is_a_record_of_its_text_and_its_path_below_the_folder(document, expected, stream):
    write("books/old/a.txt", "x\ny<|endoftext|>z")

    def named(record):
        return {"text": f"{record['path']}:{record['text']}"}

    for options in ({"template": "{path}:{text}"}, {"transform": named, "transform_version": 1}):
        data = module(Text("books/old", document=document, stream=stream, **options), seq_len=len(expected) - 1)
        batch = next(iter(data.train_dataloader()))
        assert spelt([batch["input_ids"][0, 0], *batch["targets"][0]]) == expected
    assert text_of(Text("books", template="{path}")) == "old/a.txt|old/a.txt|"


def test_characters_and_their_alphabet_are_those_of_the_outputs():
    source = Chars(write("a.txt", "abca"), alphabet="corpus", transform=shouted)
    assert split_ids(source) == [0, 1, 2, 0] and module(source, seq_len=2).decode([0, 1, 2]) == "ABC"
    with pytest.raises(DataError, match="a.txt, line 1: 'A' .* is not in the alphabet"):
        module(Chars("a.txt", characters="abc", transform=shouted))


def with_suffix(record):
    calls.append(record)
    return {"text": record["text"] + Path("suffix").read_text()}


def test_a_transform_that_reads_a_changed_file_is_never_stale_and_only_new_outputs_are_tokenized(monkeypatch):
    source = Text(jsonl("a.jsonl", [{"text": "a"}]), transform=with_suffix)
    for suffix in ("x", "y"):
        write("suffix", suffix)
        assert text_of(source) == f"a{suffix}|"
    monkeypatch.setattr(DocumentEncoder, "encode", lambda *_: pytest.fail("tokenized again"))
    write("suffix", "x")
    assert text_of(source) == "ax|" and len(calls) == 3


def test_with_a_version_a_warm_start_does_not_call_it_until_the_version_or_the_code_changes():
    path = jsonl("a.jsonl", [{"text": "a"}])
    write("suffix", "x")
    assert text_of(Text(path, transform=with_suffix, transform_version="1")) == "ax|"
    write("suffix", "y")
    assert text_of(Text(path, transform=with_suffix, transform_version="1")) == "ax|" and len(calls) == 1
    assert text_of(Text(path, transform=with_suffix, transform_version="2")) == "ay|"
    functions = [shouted, lambda _: {"text": "b"}, lambda _: {"text": "c"}]
    functions += [functools.partial(dict, text=text) for text in "de"]
    assert [text_of(Text(path, transform=f, transform_version="1")) for f in functions] == [
        "A|",
        "b|",
        "c|",
        "d|",
        "e|",
    ]


def test_a_subclass_is_not_served_the_tokens_of_its_base():
    class Backwards(DocumentEncoder):
        def _write(self, batch, ids, *others):
            super()._write(batch, ids[::-1], *others)

    class Mirrored(Text):
        def _encode(self, encoder, *others):
            return super()._encode(Backwards(**vars(encoder)), *others)

    path = write("a.txt", "plain")
    assert [text_of(kind(path)) for kind in (Text, Mirrored, Text)] == ["plain|", "nialp|", "plain|"]


def failing(record):
    time.sleep(record.get("seconds", 0))
    return {"text": f"{1 / record['n']} {os.getpid()}"}


@pytest.mark.parametrize("seconds", [0, 0.0005])
def test_an_exception_names_the_line_and_keeps_its_traceback_whatever_on_error_is(seconds):
    path = jsonl("a.jsonl", ({"n": n - 1500, "seconds": seconds} for n in range(1, 2000)))
    with pytest.raises(DataError, match="a.jsonl, line 1500: transform raised ZeroDivisionError") as caught:
        module(Text(path, transform=failing, on_error="skip"))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: "1")(0)) < 2, reason="needs two cores on Linux")
@pytest.mark.parametrize("files", [1, 40])
def test_a_slow_function_runs_on_other_processes_and_its_outputs_stay_in_order(files):
    for number in range(files):
        each = range(1 + number * 2000 // files, 1 + (number + 1) * 2000 // files)
        jsonl(f"data/{number}.jsonl", ({"n": n, "seconds": 0.0005} for n in each))
    values, processes = zip(*map(str.split, text_of(Text("data", transform=failing)).split("|")[:-1]))
    assert list(map(float, values)) == [1 / n for n in range(1, 2001)] and len(set(processes)) >= 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transform": lambda record: "text"}, DataError, "line 1: transform returned 'text'. Return a dict"),
        ({"transform": lambda record: {"txt": "a"}}, DataError, 'line 1: there is no column "text"'),
        ({"transform": same, "template": "{body}{titel}"}, DataError, 'there is no column "titel"'),
        ({"transform": lambda record: None}, DataError, "transform dropped 3 rows, by returning None"),
        ({"transform": "nowhere.clean"}, ConfigError, "cannot be imported"),
        ({"transform": "os.sep"}, ConfigError, "is no function"),
        ({"transform": 3}, ConfigError, "must be a function or text"),
        ({"transform_version": "1"}, ConfigError, "goes with transform"),
        ({"transform": same, "stream": True}, ConfigError, "Set transform_version"),
    ],
)
def test_a_mistake_says_what_to_do(options, error, message):
    with pytest.raises(error, match=message):
        module(Text(**saved("jsonl"), **options))


def test_trace_and_errors_keep_the_line_of_the_record():
    data = module(Text(**saved("jsonl"), transform=repeated, pack=True), seq_len=2)
    assert sorted(data.trace(step)[0].places[0].line for step in range(4)) == [1, 3, 3, 3]
    source = Text("a.jsonl", on_error="skip", transform=lambda record: {"text": None if record["n"] == 3 else "abcd"})
    assert 'a.jsonl, line 3: "text" is null' in str(module(source).summary())


def numbered(n):
    question = f"<{n}> is the number of this question, which is long enough"
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": f"<{n}>"}]
    ids = list(question.encode())
    return {"text": question, "question": question, "answer": f"<{n}>", "messages": turns, "repo": n // 4} | {
        "prompt": question,
        "chosen": f"<{n}>",
        "rejected": "No",
        "input_ids": [*ids, *f"<{n}>".encode()],
        "completion_mask": [0] * len(ids) + [1] * len(f"<{n}>"),
    }


def varied(record):
    """Three outputs, none of which has the record's key."""
    return [numbered(record["n"] + 1000 * copy) for copy in (1, 2, 3)]


KINDS = {
    "text": (Text, ["text"], {"pack": True}),
    "stream": (Text, ["text"], {"pack": True, "stream": True}),
    "template": (Text, ["text", "answer"], {"pack": True, "template": "{answer} {text}"}),
    "split_by": (QA, ["question", "answer", "repo"], {"split_by": "repo"}),
    "qa": (QA, ["question", "answer"], {}),
    "chat": (Chat, ["messages"], {"chat_template": PLAIN_CHAT}),
    "pairs": (Pairs, ["prompt", "chosen", "rejected"], {}),
    "chat pairs": (Pairs, ["prompt", "chosen", "rejected"], {"chat_template": PLAIN_CHAT}),
    "tokenized": (Tokenized, ["input_ids", "completion_mask"], {}),
}


@pytest.mark.parametrize("name", KINDS)
def test_all_outputs_have_the_split_of_the_record_as_read_or_else_of_the_first_of_them(name):
    kind, columns, options = KINDS[name]

    def only(record):
        return {column: record[column] for column in columns}

    def held(records, **more):
        source = kind(jsonl(f"{random.random()}.jsonl", records), **options, **more)
        data = module(source, seq_len=200, val_fraction=0.2, tokenizer=byte_tokenizer(), allow_overlap=True)
        return {int(n) for row in rows(data.val_dataloader()) for n in re.findall(r"<(\d+)>", spelt(row))}

    transform = {"transform": lambda record: list(map(only, varied(record))), "transform_version": "1"}
    expected = held(only(numbered(n)) for n in range(120))
    assert 10 < len(expected) < 50
    found = held((only(numbered(n)) | {"n": n} for n in range(120)), **transform)
    assert found == {n + 1000 * copy for n in expected for copy in (1, 2, 3)}
    firsts = held(only(numbered(n + 1000)) for n in range(120))
    assert held(({"n": n} for n in range(120)), **transform) == {n + 1000 * copy for n in firsts for copy in range(3)}


def test_prompts_are_those_of_the_outputs():
    def swapped(record):
        return {"question": record["answer"], "answer": record["question"]}

    path = jsonl("a.jsonl", ({"question": f"q{n}", "answer": f"a{n}"} for n in range(50)))
    (batch,) = module(QA(path, transform=swapped), seq_len=16, batch_size=50, val_fraction=0.2).prompt_dataloader()
    assert [spelt(ids).strip("|\n") for ids in batch["input_ids"]] == [f"a{q[1:]}" for q in batch["references"]]


@pytest.mark.parametrize("kind", [Text, Chars])
def test_a_resume_goes_on_with_the_same_outputs_and_refuses_others(kind):
    def made():
        return module(kind(write("a.txt", "abcdefgh" * 20), transform=with_suffix), shuffle=True)

    write("suffix", "x")
    batches = iter((data := made()).train_dataloader())
    next(batches)
    (resumed := made()).load_state_dict(state := data.state_dict())
    assert plain(resumed.train_dataloader()) == plain(batches)
    write("suffix", "y")
    with pytest.raises(ResumeError, match="the transform has changed or is not deterministic"):
        made().load_state_dict(state)


def test_a_stream_is_known_by_its_version():
    def made(version):
        return module(Text(write("a.txt", "abcdefgh" * 20), stream=True, transform=same, transform_version=version))

    with pytest.raises(ResumeError, match="transform_version was '1' and is now '2'"):
        made("2").load_state_dict(made("1").state_dict())


def test_yaml_names_it_by_its_import_path_and_a_checkpoint_neither_holds_nor_imports_it():
    path = jsonl("a.jsonl", [{"text": "abcdefgh" * 9}])
    write(
        "a.yaml",
        f"source: {{backend: mix, sources: {{a: {{backend: text, path: {path}}}}}}}\nseq_len: 4\nbatch_size: 1",
    )
    data = LMDataModule.from_config("a.yaml", [f"source.sources.a.transform={__name__}.shouted", "val_fraction=0"])
    assert data.decode(next(iter(pickle.loads(pickle.dumps(data)).train_dataloader()))["input_ids"][0]).isupper()
    fit(data, save="a.ckpt", max_steps=1)
    assert "shouted" not in str(torch.load("a.ckpt", weights_only=True))
    with pytest.raises(ConfigError, match="transform was an object.*Pass source= again"):
        LMDataModule.load_from_checkpoint("a.ckpt")
    assert (
        LMDataModule.load_from_checkpoint("a.ckpt", source=Mix({"a": Text(path, transform=shouted)})).tokens_seen == 4
    )


def test_outputs_that_equal_a_held_out_one_are_masked():
    records = [{"text": f"<{n // 2}> is a notice that is long enough to be no heading at all {n}"} for n in range(400)]
    source = Text(dataset=records, pack=True, transform=lambda record: {"text": record["text"].rpartition(" ")[0]})
    with pytest.warns(UserWarning, match="are masked"):
        data = module(source, seq_len=80, val_fraction=0.04)
    held, trained = (
        {spelt(row).strip(".") for row in rows(loader, "targets")}
        for loader in (data.val_dataloader(), data.train_dataloader())
    )
    assert len(held) > 5 and not held & trained


def test_a_few_records_of_very_many_outputs_each_stay_in_one_split():
    for book in range(5):
        write(f"books/{book}.txt", "\n\n".join(f"<{book}> {number}" for number in range(200)))
    source = Text("books", transform=lambda record: [{"text": text} for text in record["text"].split("\n\n")])
    held, trained = (set(re.findall("<.>", text_of(source, split, val_fraction=0.2))) for split in ("val", "train"))
    assert held and trained and not held & trained


def test_with_a_version_functions_that_differ_in_what_is_bound_to_them_have_entries_of_their_own():
    def closure(text):
        count = 0

        def function(record):
            nonlocal count
            count += 1
            calls.append(record)
            return {"text": text}

        return function

    class Instance:
        def __init__(self, text):
            self.text = text

        def __call__(self, record):
            return {"text": self.text}

    def decorated(function):
        return lambda record: function(record)

    functions = [*map(closure, "ab"), *map(Instance, "cd"), *(lambda _, text=text: {"text": text} for text in "ef")]
    functions += [decorated(lambda _: {"text": "g"}), decorated(lambda _: {"text": "h"})]
    path = jsonl("a.jsonl", [{"text": "x"}])
    found = [text_of(Text(path, transform=function, transform_version=1)) for function in functions * 2]
    assert "".join(found) == "a|b|c|d|e|f|g|h|" * 2 and len(calls) == 2


def test_a_dict_that_is_used_again_and_a_value_that_cannot_be_sent_do_no_harm():
    def twice(record):
        time.sleep(0.0002)
        for letter in "ab":
            record.update(text=letter, match=re.match("", ""))
            yield record

    assert text_of(Text(dataset=[{"n": 0}] * 1500, transform=twice)) == "a|b|" * 1500


def test_a_class_label_is_its_number_and_as_text_its_name():
    features = datasets.Features({"label": datasets.ClassLabel(names=["bad", "good"])})
    table = datasets.Dataset.from_dict({"label": [0, 1]}, features)
    source = Text(dataset=table, template="{label}{sign}", transform=lambda r: r | {"sign": "-+"[r["label"]]})
    assert text_of(source) == "bad-|good+|"


def test_a_list_may_hold_tensors_and_an_equal_one_resumes():
    def made():
        return module(Tokenized(dataset=[{"input_ids": torch.arange(5), "v": torch.ones(2)}], carry=["v"]))

    (data := made()).load_state_dict(made().state_dict())
    assert plain(data.train_dataloader())[0]["v"] == [[1, 1]]
