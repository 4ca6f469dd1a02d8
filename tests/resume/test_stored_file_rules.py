"""States that release 0.1.0 saved with files that it read in another way. It wrote `states/v1-files.json`."""

import json
from pathlib import Path

import datasets
import pytest

from lm_datamodule import QA, LMDataModule, ResumeError, Text
from tests.support import byte_tokenizer, jsonl, rows, write

STATES = Path(__file__).parent / "states/v1-files.json"


def sources():
    for name in ("README.md", "train.txt", "test.txt", "LICENSE"):
        write(f"data/{name}", name * 20)
    jsonl("wiki_00", [{"text": "One."}] * 20)
    features = datasets.Features({"text": datasets.Json(), "label": datasets.ClassLabel(names=["no", "yes"])})
    table = datasets.Dataset.from_dict({"text": ["a b", 2] * 30, "label": [0, 1] * 30}, features=features)
    return {
        "folder": Text("data"),
        "misnamed": Text("wiki_00", column="body"),
        "json": Text(dataset=table),
        "labels": QA(dataset=table, question="text", answer="label", sep_token="<sep>"),
    }


def module(source):
    return LMDataModule(source, seq_len=16, batch_size=2, val_fraction=0, tokenizer=byte_tokenizer())


def resumed(name, source):
    """The rows that follow the state now, and those that followed it then."""
    case, data = json.loads(STATES.read_text())[name], module(source)
    data.load_state_dict(case["state"])
    data.setup("fit")
    return data, case["following"]


def test_a_folder_that_is_now_divided_goes_on_in_a_list():
    with pytest.raises(ResumeError, match=r"the data changed.*path=\['data'\]"):
        resumed("folder", sources()["folder"])
    data, before = resumed("folder", Text(["data"]))
    assert rows(data.train_dataloader())[:4] == before


def test_an_option_that_had_no_effect_may_be_left_out():
    sources()
    data, before = resumed("misnamed", Text("wiki_00", format="text"))
    assert rows(data.train_dataloader())[:4] == before


def test_decoded_columns_go_on_corrected_or_start_a_new_pass():
    with pytest.warns(UserWarning, match="have come to be decoded.*a new pass starts"):
        resumed("json", sources()["json"])
    data, before = resumed("labels", sources()["labels"])
    now = rows(data.train_dataloader())[:4]
    assert ["no" in data.decode(row) for row in now] == ["<sep>0" in data.decode(row) for row in before]
    assert now != before
