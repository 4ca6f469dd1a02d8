"""A card means what it means to `datasets`: by `path`, by `dataset`, and for a Hub name that is streamed."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import yaml

from lm_datamodule import ConfigError, DataError, LMDataModule, ResumeError, Shards, Text
from tests.servers import Hub
from tests.support import byte_tokenizer, firsts, llmc, module, rows, spelt, split_ids, text_of, write

CHECKSUMS = ["data/SHA256SUMS", "data/checksums.txt", "data/a.jsonl.md5", "data/a.jsonl.sha512"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def hub():
    server = Hub()
    server.root = Path("set").absolute()
    yield server
    server.stop()


def data_set(names, readme=None, standalone=None):
    """Each file holds its own name in brackets, as a row if it is a table."""
    for name in names:
        write(f"set/{name}", json.dumps({"text": f"<{name}>"}) if ".json" in name else f"<{name}>")
    write("set/README.md", (f"---\n{yaml.dump({'configs': readme})}---\n" if readme else "") + "<README.md>")
    if standalone is not None:
        write("set/.huggingface.yaml", json.dumps(standalone))


def default(data_files, **others):
    return [{"config_name": "default", "data_files": data_files, **others}]


def splits(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


def names_in(text):
    return re.findall("<(.*?)>", text)


def read(source):
    (member,) = module(source).feed.data.members.values()
    return {split: names_in(text_of(source, split)) for split in member.splits}


def on_hub(hub, **options):
    return Text(dataset="owner/name", stream=True, storage_options={"endpoint": hub.url, "token": False}, **options)


def streamed(hub, **options):
    """Return the files that a stream trains on, and those that it validates on."""
    hub.commit()
    data = module(on_hub(hub, **options), seq_len=1, batch_size=100, max_tokens=100)
    (member,) = data.feed.data.members.values()
    found = {"train": sorted(set(names_in(spelt(firsts(data.train_dataloader())))))}
    if "val" in member.splits:
        tokens = member.splits["val"].tokens
        found["val"] = names_in(spelt(tokens.read(0, tokens.size)))
    return found


CASES = {
    "a wildcard takes only data": (
        [
            "data/a.jsonl",
            "data/deep/b.jsonl",
            "data/README.md",
            "data/config.json",
            "data/dataset_info.json",
            "data/SHA256SUMS",
            "data/__old__/c.jsonl",
            "data/.d.jsonl",
            "data/" + "long_" * 30 + "script.py",
        ],
        default("data/**"),
    ),
    "no README among texts": (["data/a.txt", "data/b.txt", "data/README.md", "data/LICENSE"], default("data/**")),
    "the whole folder": (["a.txt", "b.txt", "LICENSE"], default("**")),
    "an unmatched pattern": (["data/a.jsonl", "b.jsonl"], default(["none/*", "data/*.csv", "data/*"])),
    "held out": (
        ["data/test.jsonl", "checks/train.jsonl", "checks/README.md"],
        default(splits(train="data/*", validation=["checks/**", "none/**"])),
    ),
    "names that are spelt out": (
        ["config.json", "x/state.json", "__x/a.json", "b.json"],
        default(["config.json", "x/state.json", "__x/*"]),
    ),
    "the order of the patterns": (["a.jsonl", "b.jsonl"], default(["b.*", "*.jsonl"])),
    "a folder for the patterns": (["en/a.jsonl", "a.jsonl"], default("./a.*", data_dir="en")),
    "a folder alone": (
        ["en/train.jsonl", "en/validation.jsonl", "en/config.json", "de/train.jsonl"],
        [{"config_name": "en", "data_dir": "en"}],
    ),
    "a default subset": (
        ["all/train.jsonl", "small/train.jsonl"],
        [{"config_name": "small", "data_files": "small/*"}, *default("all/*", config_name="all", default=True)],
    ),
    "only .huggingface.yaml": (
        ["a.jsonl", "held.jsonl"],
        None,
        {"configs": default(splits(train="a.*", validation="held.*"))},
    ),
    ".huggingface.yaml wins": (["a.jsonl", "b.jsonl"], default("a.*"), {"configs": default("b.*")}),
    ".huggingface.yaml adds": (["a.jsonl", "b.jsonl"], default("a.*"), {"license": "mit"}),
}


@pytest.mark.filterwarnings("ignore:.*not named as tables")
@pytest.mark.parametrize("case", CASES)
def test_a_card_gives_the_rows_that_datasets_loads(case, hub):
    data_set(*CASES[case])
    loaded = datasets.load_dataset("./set")
    expected = {split.removesuffix("idation"): names_in("".join(loaded[split]["text"])) for split in loaded}
    assert read(Text("set")) == read(Text(dataset="set")) == expected
    assert streamed(hub) == expected | {"train": sorted(set(expected["train"]))}


@pytest.mark.filterwarnings("ignore:.*not named as tables")
def test_checksums_and_notes_are_no_data_even_where_datasets_would_take_them(hub):
    data_set(["data/a.jsonl", "data/LICENSE.txt", "data/notes.md", *CHECKSUMS], default("data/**"))
    assert read(Text("set")) == read(Text(dataset="set")) == streamed(hub) == {"train": ["data/a.jsonl"]}
    assert "left out as no data" in str(module(Text(dataset="set")).summary())


def test_a_data_set_of_texts_with_no_configs_does_not_train_on_its_readme(hub):
    data_set(["a.txt", "b.txt", "LICENSE.txt"])
    assert read(Text(dataset="set")) == streamed(hub) == {"train": ["a.txt", "b.txt"]}


def test_a_split_that_matches_no_file_is_passed_over(hub):
    data_set(["a.jsonl"], default(splits(train="a.*", validation="none/*")))
    assert read(Text("set")) == streamed(hub) == {"train": ["a.jsonl"]}


def test_a_hub_card_that_matches_no_file_is_refused(hub):
    data_set(["a.jsonl"], default("none/*"))
    with pytest.raises(DataError, match="matches no data file. Name them: path="):
        streamed(hub)


def test_two_defaults_need_a_subset(hub):
    data_set(["a.jsonl", "b.jsonl"], default("a.*") + default("b.*", config_name="b", default=True))
    for attempt in (lambda: read(Text("set")), lambda: streamed(hub)):
        with pytest.raises(ConfigError, match="several subsets. Set subset"):
            attempt()
    assert read(Text("set", subset="b")) == streamed(hub, subset="b") == {"train": ["b.jsonl"]}


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("configs: [", r"\.huggingface\.yaml starts with malformed"),
        (yaml.dump({"configs": default("**.jsonl")}), "lists"),
    ],
)
def test_a_broken_card_is_refused_and_a_glob_passes_it_over(card, message):
    data_set(["a.jsonl"])
    write("set/.huggingface.yaml", card)
    with pytest.raises(DataError, match=f"{message}.* with a glob"):
        read(Text("set"))
    assert read(Text("set/*")) == {"train": ["a.jsonl"]}


def test_the_standalone_card_of_a_remote_folder_counts_and_is_no_data(s3, web):
    data_set(["a.jsonl", "b.jsonl"], None, {"configs": default("b.*")})
    s3.upload(*Path("set").iterdir())
    for url, options in ((s3.url("set"), s3.options), (f"{web.url}/set/", None)):
        assert read(Text(url, storage_options=options)) == {"train": ["b.jsonl"]}
        whole = text_of(Text([url], storage_options=options, format="text"))
        assert names_in(whole) == ["README.md", "a.jsonl", "b.jsonl"] and "configs" not in whole


def test_a_card_may_list_token_files():
    data_set(["data/README.md", "data/checksums.txt"], default("data/**"))
    llmc("set/data/a.bin", range(9))
    llmc("set/b.bin", range(5))
    assert split_ids(Shards("set")) == list(range(9))


def test_a_folder_with_no_card_does_not_import_datasets():
    data_set(["a.txt"])
    script = "import sys, lm_datamodule as m, lm_datamodule.feed as f\n"
    script += "f.Feed(m.Chars('set'), seq_len=2, batch_size=1, val_fraction=0).data\nprint('datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_run_of_release_2_that_trained_on_checksums_is_told_how_to_go_on(is_streamed, hub):
    data_set(["data/a.txt", "data/checksums.txt"], default("data/**"))
    hub.commit()
    now = on_hub(hub) if is_streamed else Text(dataset="set")
    root = f"hf://datasets/owner/name@{hub.head}" if is_streamed else "set"
    files = [f"{root}/data/a.txt", f"{root}/data/checksums.txt"]
    then = Text(files, stream=is_streamed, storage_options=now.storage_options)
    options = {"seq_len": 4, "batch_size": 1, "val_fraction": 0, "max_tokens": 64, "tokenizer": byte_tokenizer()}
    state = module(then, **options).state_dict()
    state["sources"][0]["version"] = 2
    (data := LMDataModule(now, shuffle=False, **options)).load_state_dict(state)
    with pytest.warns(UserWarning, match="2 training files became 1.*give the files that trained as a list in path"):
        data.setup("fit")


def test_a_stream_of_release_2_that_passed_over_the_standalone_card_goes_on_as_the_error_advises(hub):
    data_set(["a.jsonl", "b.jsonl"])
    hub.commit()
    options = {"seq_len": 2, "batch_size": 1, "val_fraction": 0, "max_tokens": 64, "tokenizer": byte_tokenizer()}
    batches = iter((before := module(on_hub(hub), **options)).train_dataloader())
    next(batches)
    state, following = before.state_dict(), rows(batches)
    state["sources"][0]["version"] = 2
    data_set([], None, {"configs": default("b.*")})
    hub.commit()
    (data := LMDataModule(on_hub(hub), shuffle=False, **options)).load_state_dict(state)
    with pytest.raises(ResumeError, match="passed over its folder's card") as caught:
        data.setup("fit")
    advised = dataclasses.replace(on_hub(hub), dataset=None, path=re.search("path='(.*?)'", str(caught.value))[1])
    (data := LMDataModule(advised, shuffle=False, **options)).load_state_dict(state)
    assert rows(data.train_dataloader()) == following
