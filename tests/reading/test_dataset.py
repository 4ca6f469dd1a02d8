import socket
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


def each_way(rows):
    """The ways to name one data set."""
    rows.to_parquet("rows.parquet")
    rows.save_to_disk("saved")
    return [{"dataset": rows}, {"dataset": "saved"}, {"path": "saved"}, {"path": "rows.parquet"}]


def test_json_and_class_columns_give_what_datasets_shows():
    label = datasets.ClassLabel(names=["no", "yes"])
    features = {"question": datasets.Json(), "answer": label, "more": {"labels": datasets.List(label)}}
    columns = {"question": ['Café\n"x"', 2], "answer": [1, 0], "more": [{"labels": [0]}, {"labels": [1]}]}
    for way in each_way(datasets.Dataset.from_dict(columns, features=datasets.Features(features))):
        assert text_of(QA(**way), seq_len=50) == 'Café\n"x"\nyes|2\nno|'
        assert text_of(Text(**way, column="more.labels.0")) == "no|yes|"
        for wanted in (0, "no"):
            assert text_of(QA(**way, filters=[["answer", "==", wanted]])) == "2\nno|"


def test_a_row_with_no_class_is_null_and_other_names_are_other_data():
    def rows(names, labels):
        features = datasets.Features({"text": datasets.ClassLabel(names=names)})
        return Text(dataset=datasets.Dataset.from_dict({"text": labels}, features=features))

    assert [text_of(rows(names, [0, 1])) for names in (["a", "b"], ["c", "d"])] == ["a|b|", "c|d|"]
    with pytest.raises(DataError, match='row 2: "text" is null'):
        module(rows(["a"], [0, -1]))


def test_a_saved_folder_is_a_path_too(splits):
    splits.save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "mapped"})  # which leaves its cache files there
    assert [text_of(Text("saved"), split) for split in ("train", "val", "test")] == ["aa|bb|", "vv|", "tt|"]


def test_a_download_from_the_hub_is_read_as_its_card_says(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("en", "de"))
    write("hub/README.md", f"---\nconfigs:\n{configs}---\nA card.")
    for name in ("en/train", "en/validation", "de/train", "de/validation"):
        write(f"hub/{name}.csv", f"text\n{name}\nNA\n")
    source = Text(dataset="hub", subset="de")
    assert [text_of(source, split) for split in ("train", "val")] == ["de/train|NA|", "de/validation|NA|"]
    with pytest.raises(DataError, match=r"Check subset, or read its files with path='hub/\*\*/\*'"):
        module(Text(dataset="hub"))
    assert [text_of(Text("hub", subset="de"), split) for split in ("train", "val")] == [
        "de/train|NA|",
        "de/validation|NA|",
    ]
    assert text_of(Text("hub/**/*")) == "de/train|NA|en/train|NA|"
    with pytest.raises(ConfigError, match="Write path='hub/en/train.csv'"):
        module(Text(dataset="hub/en/train.csv"))


def test_the_shards_of_an_earlier_save_are_left_out():
    datasets.Dataset.from_dict({"text": ["old", "older"]}).save_to_disk("saved", num_shards=2)
    datasets.Dataset.from_dict({"text": ["newer"]}).save_to_disk("saved")
    assert text_of(Text("saved")) == "newer|"


def test_classes_that_only_the_card_names(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("datasets").absolute())
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    names = "      class_label:\n        names: [never, always]\n"
    write("hub/README.md", f"---\ndataset_info:\n  features:\n  - name: text\n    dtype:\n{names}---\n")
    write("hub/train.jsonl", '{"text": 1}\n')
    assert text_of(Text(dataset="hub")) == "always|"
