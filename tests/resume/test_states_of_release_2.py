"""Runs that release 0.2.0 began go on as they began, whatever the defaults are now.

That release wrote `states/v2-kinds.json`, by running this file. Each batch is stored as two hashes.
"""

import datetime
import itertools
import json
import os
import re
import tempfile
import types
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from lm_datamodule import QA, Chars, Chat, ConfigError, LMDataModule, Mix, Pairs, ResumeError, Shards, Text, Tokenized
from lm_datamodule.base.hashing import content_key
from tests.reading.test_folders import advised
from tests.support import PLAIN_CHAT, SMOL, byte_tokenizer, jsonl, llmc, rows, spelt, write
from tests.training import Recorder, fit, trainer

STATES = Path(__file__).parent / "states/v2-kinds.json"
DATED = "{{ strftime_now('%d %m %Y') }}" + PLAIN_CHAT
BEFORE, AFTER = 7, 24
"""The batches of a later epoch that lie before each state, and those that are stored after it."""


def record(i):
    question, answer = f"What is {i} times {i % 13}?", f"It is  {i * (i % 13)}."
    asked = [{"role": "system", "content": f"Rule {i % 3}"}, {"role": "user", "content": question}]
    return {
        "title": f"No. {i}",
        "text": f"Document {i} " + "ab" * (i % 11),
        "n": i,
        "question": question,
        "answer": answer,
        "messages": [*asked, {"role": "assistant", "content": answer}],
    }


def write_files():
    records = list(map(record, range(240)))
    jsonl("rows.jsonl", records)
    jsonl("held.jsonl", [*records[5:200:40], record(999)])
    for number in range(8):
        jsonl(f"parts/{number}.jsonl", records[30 * number :][:30])
        Path("tables").mkdir(exist_ok=True)
        pyarrow.parquet.write_table(pa.Table.from_pylist(records[30 * number :][:30]), f"tables/{number}.parquet")
        write(f"books/{number}.txt", "\n".join(own["text"] for own in records[30 * number :][:30]))
    jsonl("pairs.jsonl", ({"prompt": r["question"], "chosen": r["answer"], "rejected": "No."} for r in records))
    wrong = [{"role": "assistant", "content": "No."}]
    jsonl("chat_pairs.jsonl", ({"chosen": r["messages"], "rejected": r["messages"][:2] + wrong} for r in records))
    jsonl("two_texts.jsonl", ({"chosen": f"{r['question']}\nYes", "rejected": f"{r['question']}\nNo"} for r in records))
    ids = ([i, i + 1, i % 7, 3, 4][: 4 + i % 2] for i in range(240))
    jsonl("ids.jsonl", ({"input_ids": own, "labels": [-100, -100, *own[2:]]} for own in ids))
    for number in range(3):
        llmc(f"shards/{number}.bin", [(number + 7 * n) % 251 for n in range(1500)])
    asked = [
        {"role": "user", "content": f"{i // 4} is the number of this prompt, which is long enough"} for i in range(400)
    ]
    jsonl(
        "sampled.jsonl", ({"messages": [own, {"role": "assistant", "content": str(i)}]} for i, own in enumerate(asked))
    )
    write("hub/README.md", "---\nconfigs:\n- config_name: default\n  data_files: data/*\n---\n")
    jsonl("hub/data/a.jsonl", records[:200])
    jsonl("hub/holdout/b.jsonl", records[200:])
    jsonl("nested/corpus/a.jsonl", records[:200])
    jsonl("nested/test/a.jsonl", records[200:])
    write("tasks/README.md", "---\nconfigs:\n- config_name: default\n  data_files: '*.jsonl'\n---\n")
    jsonl("tasks/train.jsonl", records[:200])
    jsonl("tasks/unit_test_tasks.jsonl", records[200:])
    for number in range(8):
        jsonl(f"ruled/{number}.jsonl", (own | {"rule": "Be brief. " * 5} for own in records[30 * number :][:30]))
    for name in ("corpus.txt", "valid.txt"):
        write(f"beside/{name}", name * 200)
    for name in ("Emma.txt", "The Great Train Robbery.txt", "The Turing Test.txt", "README.md"):
        write(f"library/{name}", name * 200)


def stream(path, **options):
    return Text(path, stream=True, shuffle_shards=2, **options)


def kinds():
    """The source and the module's options of each stored run."""
    templated = Text("rows.jsonl", template="{title}: {text}")
    chat = Chat("rows.jsonl", chat_template=PLAIN_CHAT, pack=True)
    members = {"web": stream("parts"), "chat": chat, "ids": Shards("shards")}
    later = [{"after_tokens": 2500, "weights": {"web": 1, "chat": 3, "ids": 0}}]
    plan = {"max_tokens": 40_000, "phases": [{"after_tokens": 0, "seq_len": 16}, {"after_tokens": 1500}]}
    return {
        "chat by name": (Chat("rows.jsonl"), {"tokenizer": SMOL}),
        "packed chat by name": (Chat("rows.jsonl", pack=True), {"tokenizer": SMOL, "seq_len": 128}),
        "chat": (chat, {"test_fraction": 0.05}),
        "qa with a template": (QA("rows.jsonl", template="{title} {question} "), {}),
        "text with a template": (templated, {}),
        "packed text with a template": (Text("rows.jsonl", template="{title}: {text}", pack=True), {}),
        "data set": (Text(dataset=datasets.Dataset.from_list(list(map(record, range(240)))), template="{n}{text}"), {}),
        "windows": (Text("rows.jsonl"), {"stride": 48}),
        "isolated windows": (Text("books"), {"isolate_documents": True}),
        "characters": (Chars("books"), {}),
        "shards": (Shards("shards", shuffle_shards=2), {}),
        "tokenized": (Tokenized("ids.jsonl"), {}),
        "text pairs": (Pairs("pairs.jsonl"), {}),
        "two texts": (Pairs("two_texts.jsonl", pack=True), {}),
        "chat pairs": (Pairs("chat_pairs.jsonl", chat_template=PLAIN_CHAT), {}),
        "pairs by name": (Pairs("pairs.jsonl", pack=True), {"tokenizer": SMOL, "seq_len": 256}),
        "stream": (stream("parts"), {}),
        "stream with no validation": (stream("parts"), {"val_fraction": 0}),
        "stream with a template": (stream("parts", template="{title}: {text}", filters=[["n", ">", 9]], pack=True), {}),
        "stream with val_path": (stream("parts", val_path="held.jsonl", template="{title}: {text}"), {}),
        "stream of row groups": (stream("tables"), {}),
        "stream of plain text": (stream("books"), {}),
        "plan": (templated, plan | {"skip": [{"step": 3, "steps": 2}]}),
        "mix": (Mix(members, weights={"web": 2, "chat": 1, "ids": 1}, phases=later), {"val_fraction": 0.02}),
        # Later releases mask, refuse or read otherwise some of the data of these.
        "sampled replies": (Chat("sampled.jsonl", chat_template=PLAIN_CHAT), {"val_fraction": 0.02}),
        "dated": (Chat("rows.jsonl", chat_template=DATED), {}),
        "card": (Text("hub"), {}),
        "subfolder": (Text("nested"), {}),
        "valid.txt": (Text("beside"), {}),
        "library": (Text("library"), {}),
        "shared field": (stream("ruled", template="{rule} {text}"), {}),
        "wider card": (Text("tasks"), {}),
    }


def made(name, source=None, **changed):
    own_source, options = kinds()[name]
    usual = {"seq_len": 64, "batch_size": 2, "seed": 7, "val_fraction": 0.1, "tokenizer": byte_tokenizer()}
    return LMDataModule(source or own_source, **usual | options | changed)


def hashed(batches):
    return [" ".join(content_key(batch[key].tolist())[:6] for key in ("input_ids", "targets")) for batch in batches]


def take(data, count):
    loader = data.train_dataloader()
    return list(itertools.islice((batch for _ in itertools.count() for batch in loader), count))


@pytest.fixture(autouse=True)
def files():
    write_files()


def stored(name):
    return json.loads(STATES.read_text())[name]


def validation_of(data):
    return content_key(hashed(data.val_dataloader()))[:6]


@pytest.mark.filterwarnings("error:.*new pass")
@pytest.mark.parametrize("name", list(kinds())[:-8])
def test_a_run_goes_on_with_the_same_batches_also_through_a_second_resume(name):
    case, data, again = stored(name), made(name), made(name)
    data.setup("fit")  # as under a Trainer, which opens the data before it loads the checkpoint
    data.load_state_dict(case["state"])
    found = take(data, AFTER // 2)
    again.load_state_dict(json.loads(json.dumps(data.state_dict())))
    assert hashed(found + take(again, AFTER // 2)) == case["following"]
    assert validation_of(data) == validation_of(again) == case["validation"]


def test_what_an_old_run_both_evaluated_and_trained_on_is_masked_from_now_on():
    case, data, allowed = (
        stored("sampled replies"),
        made("sampled replies"),
        made("sampled replies", allow_overlap=True),
    )
    allowed.load_state_dict(case["state"])
    assert hashed(take(allowed, AFTER)) == case["following"]
    data.load_state_dict(case["state"])
    with pytest.warns(UserWarning, match="are masked"), pytest.warns(UserWarning, match="may have trained on"):
        found = hashed(take(data, AFTER))
    assert found != case["following"] and [pair[:6] for pair in found] == [pair[:6] for pair in case["following"]]


@pytest.mark.parametrize(("name", "path"), [("card", ["hub/*/*"]), ("subfolder", ["nested"])])
def test_a_folder_whose_splits_are_now_others_starts_a_new_pass_or_goes_on_in_a_list(name, path):
    (data := made(name)).load_state_dict(stored(name)["state"])
    with pytest.warns(UserWarning, match="2 training files became 1, and a new pass starts"):
        assert hashed(take(data, 5)) == hashed(take(made(name), 5))
    (data := made(name, Text(path))).load_state_dict(stored(name)["state"])
    assert hashed(take(data, AFTER)) == stored(name)["following"]


@pytest.mark.parametrize(("name", "meaning"), [("valid.txt", 0), ("library", 1)])
def test_a_folder_that_is_now_refused_goes_on_as_the_error_advises(name, meaning):
    with pytest.raises(ConfigError, match="not certain") as caught:
        made(name).prepare_data()
    (data := made(name, advised(caught.value)[meaning])).load_state_dict(stored(name)["state"])
    assert hashed(take(data, AFTER)) == stored(name)["following"]


def test_a_card_that_adds_files_is_passed_over_as_the_error_advises():
    case, data, advised_data = stored("wider card"), made("wider card"), made("wider card", Text("tasks/**/*"))
    data.load_state_dict(case["state"])
    with pytest.raises(ResumeError, match=re.escape("passed over its folder's card, as path='tasks/**/*' still does")):
        data.setup("fit")
    advised_data.load_state_dict(case["state"])
    assert hashed(take(advised_data, AFTER)) == case["following"]


def test_a_trainer_resumes_an_old_run_on_data_that_a_new_run_refuses():
    case = stored("shared field")
    with pytest.raises(ConfigError, match="Set split_by"):
        fit(made("shared field"), max_steps=1)
    (old := made("shared field")).load_state_dict(case["state"])
    fit(old, save="run.ckpt", max_steps=2)
    fit(data := made("shared field"), "run.ckpt", max_steps=5)
    assert hashed(take(data, 3)) == case["following"][5:8]
    trainer().validate(Recorder(), data := made("shared field"), ckpt_path="run.ckpt", verbose=False)
    assert validation_of(data) == case["validation"]


def test_loaders_that_were_made_before_the_state_was_loaded_follow_it():
    case, data = stored("chat"), made("chat")
    training, validation, prompts = data.train_dataloader(), data.val_dataloader(), data.prompt_dataloader()
    asked = rows(prompts)
    assert content_key(hashed(validation))[:6] != case["validation"]
    data.load_state_dict(case["state"])
    assert hashed(itertools.islice(training, 3)) == case["following"][:3]
    assert content_key(hashed(validation))[:6] == case["validation"]
    assert asked != rows(prompts) == rows(data.prompt_dataloader())


def test_a_trainer_evaluates_an_old_checkpoint_on_the_split_that_it_did_not_train_on():
    fit(made("chat"), save="run.ckpt", max_steps=1)
    torch.save(torch.load("run.ckpt") | {"LMDataModule": stored("chat")["state"]}, "run.ckpt")
    trainer().validate(model := Recorder(), data := made("chat"), ckpt_path="run.ckpt", verbose=False)
    assert validation_of(data) == stored("chat")["validation"]
    assert model.evaluated == [batch["targets"][batch["targets"] != -100].tolist() for batch in data.val_dataloader()]
    fit(data, max_steps=1)
    assert validation_of(data) == validation_of(made("chat")) != stored("chat")["validation"]


def test_a_source_that_is_added_gets_the_new_conventions_and_the_old_one_keeps_its_own():
    case, qa = stored("chat"), QA("held.jsonl", template="{title} {question} ")
    source = Mix({"qa": qa, "chat": kinds()["chat"][0]}, weights={"qa": 0, "chat": 1})
    (data := made("chat", source)).load_state_dict(case["state"])
    assert [pair[:6] for pair in hashed(take(data, 9))] == [pair[:6] for pair in case["following"][:9]]
    found = {identity["name"]: identity["conventions"]["split_keys"] for identity in data.state_dict()["sources"]}
    assert found == {"chat": "rendered", "qa": "bare"}


def on_day(monkeypatch, day):
    class Date(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.fromisoformat(day)

    monkeypatch.setattr("lm_datamodule.sources.chat_options.datetime", types.SimpleNamespace(date=Date))


def test_a_run_keeps_the_date_that_its_template_prints(monkeypatch):
    on_day(monkeypatch, "2027-01-06")  # when the state was written, which it does not say
    (data := made("dated")).load_state_dict(stored("dated")["state"])
    found = take(data, AFTER // 2)
    on_day(monkeypatch, "2031-05-05")
    (again := made("dated", cache_dir="another node")).load_state_dict(data.state_dict())
    assert hashed(found + take(again, AFTER // 2)) == stored("dated")["following"]
    assert spelt(again.prompt("Hi")).startswith("06 01 2027")
    assert spelt(made("dated", cache_dir="another node").prompt("Hi")).startswith("05 05 2031")


def test_a_date_that_an_old_state_does_not_give_is_corrected_in_place(monkeypatch):
    on_day(monkeypatch, "2031-05-05")
    (data := made("dated")).load_state_dict(stored("dated")["state"])
    targets = [hashes.split()[1] for hashes in hashed(take(data, AFTER))]
    assert targets == [hashes.split()[1] for hashes in stored("dated")["following"]]


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    write_files()
    cases = []
    for name in kinds():
        data = made(name)
        take(data, BEFORE + (0 if data.options.max_tokens else len(data.train_dataloader())))
        case = {"state": data.state_dict(), "following": hashed(take(data, AFTER))}
        case["validation"] = validation_of(data)
        cases.append(f'"{name}": {json.dumps(case, separators=(",", ":"))}')
    with open(STATES, "x") as file:
        file.write("{\n" + ",\n".join(cases) + "\n}\n")
