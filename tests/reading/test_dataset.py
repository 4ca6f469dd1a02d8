from pathlib import Path

import datasets
import pytest

from lm_datamodule import QA, ConfigError, DataError, ResumeError, Text
from tests.support import module, text_of, write

SPLITS = {"train": ["aa", "bb"], "validation": ["vv"], "test": ["tt"]}


@pytest.fixture
def splits():
    return datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in SPLITS.items()})


def test_a_data_set_brings_its_own_validation_split(splits):
    splits.save_to_disk("saved")
    for dataset in (splits, "saved"):
        source = Text(dataset=dataset, test_split="test")
        assert [text_of(source, split, val_fraction=0.5) for split in ("train", "val", "test")] == [
            "aa|bb|",
            "vv|",
            "tt|",
        ]


def test_a_hub_name_is_loaded_with_its_subset_and_revision(splits, monkeypatch):
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: calls.append((args, options)) or splits)
    assert text_of(Text(dataset="owner/name", subset="main", revision="abc", split="test")) == "tt|"
    assert calls == [(("owner/name", "main"), {"revision": "abc"})]


def test_selections_apply_and_fraction_keeps_the_first_rows():
    rows = datasets.Dataset.from_dict({"question": list("abcd"), "answer": [1, 2, 3, 4]}).select([3, 1, 0, 2])
    assert text_of(QA(dataset=rows, fraction=0.5)) == "d\n4|b\n2|"


def test_content_decides_what_is_encoded_again(encoded):
    for texts in (["a", "b"], ["a", "b"], ["a", "c"]):
        datasets.Dataset.from_dict({"text": texts}).save_to_disk("saved")
        assert text_of(Text(dataset="saved")) == "|".join(texts) + "|"
    assert len(encoded) == 2


def test_mistakes_are_named(splits):
    with pytest.raises(ConfigError, match='no split "tran". Did you mean "train"'):
        module(Text(dataset=splits, split="tran"))
    with pytest.raises(DataError, match="no column \"body\". The columns are: 'text'"):
        module(Text(dataset=splits, column="body"))
    with pytest.raises(ConfigError, match="streaming"):
        module(Text(dataset=splits["train"].to_iterable_dataset()))
    with pytest.raises(ConfigError, match="transform"):
        module(Text(dataset=splits["train"].with_transform(dict)))


@pytest.mark.parametrize("way", ["filter", "column", "rows"])
def test_rows_in_memory_are_known_by_their_content_and_not_by_a_fingerprint(way):
    def made(banned):
        write("banned.txt", banned)
        rows = datasets.load_from_disk("saved")
        if way == "filter":
            return Text(dataset=rows.filter(is_allowed, keep_in_memory=True))
        mapped = rows.map(censored, keep_in_memory=True, remove_columns="text")
        if way == "column":
            return Text(dataset=datasets.concatenate_datasets([rows, mapped], axis=1), column="clean")
        return Text(dataset=datasets.concatenate_datasets([rows.select([2]), mapped.rename_column("clean", "text")]))

    datasets.Dataset.from_dict({"text": ["aaaa", "bbbb", "cccc"]}).save_to_disk("saved")
    state = module(made("aaaa")).state_dict()
    assert "aaaa" in text_of(made("bbbb")) and "bbbb" not in text_of(made("bbbb"))
    with pytest.raises(ResumeError, match="the data changed"):
        module(made("bbbb")).load_state_dict(state)


def is_allowed(row):
    return row["text"] != Path("banned.txt").read_text()


def censored(row):
    return {"clean": row["text"] if is_allowed(row) else "----"}
