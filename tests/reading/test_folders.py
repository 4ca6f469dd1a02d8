import dataclasses
import json
import os
import py_compile
import re
import sysconfig
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import QA, Chars, ConfigError, DataError, Shards, Text
from tests.support import ROOT, jsonl, llmc, module, split_ids, text_of, write
from tests.training import fit

PNG = (ROOT / "docs/inspect.png").read_bytes()


def folder(*names):
    """Each file holds its own name."""
    for name in names:
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pa.table({"text": [name]}), path)
        else:
            write(path, PNG if name.endswith(".png") else json.dumps({"text": name}) if ".json" in name else name)
    return "data"


def splits(source):
    (member,) = module(source).feed.data.members.values()
    return {split: text_of(source, split)[:-1].replace("|", " ") for split in member.splits}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("train", "val", "test", "left_out"),
    [
        ("train.txt", "", "test.txt", "README.md LICENSE"),
        ("data.jsonl", "", "test.jsonl", "README.txt LICENSE-2.0.txt"),
        ("a.jsonl", "dev-00000-of-00001.parquet", "test_2.json", "dataset_info.json logo.png"),
        ("a.jsonl dev.to/a.jsonl dev_to_posts.jsonl my_test_notes.txt", "", "", ""),
        ("extra.txt x_train_0.txt", "x.eval.txt", "xTest12.txt", ""),
        ("extra.jsonl x_train_0.jsonl", "my_eval_set.jsonl", "testData.jsonl", ""),
        ("train/a.txt train/dev_tips.txt", "valid/a.txt", "test/training_tips.txt", ""),
        ("corpus/a.jsonl", "dev/a.txt", "test/a.jsonl", ""),
        ("train/train-00000-of-00001.jsonl", "", "test/train-00000-of-00001.jsonl", ""),
        ("dev/train.jsonl", "", "dev/test.jsonl", ""),
        ("test.txt", "", "", ""),
        ("test.jsonl val.jsonl", "", "", ""),
        ("part-00000.json part-00001.json", "", "", "_SUCCESS _temporary/0/part-00002.json"),
        ("authors.jsonl license.jsonl", "", "", "CITATION.cff"),
        ("README.md a.txt", "", "", "cover.png"),
        ("data/train-00000-of-00002.parquet", "data/validation-00000-of-00001.parquet", "", "README.md"),
        ("README.md test.py tests/a.py train.py", "", "", ""),
        ("a.py b.py c.py d.py e.py f.py fixtures/test.txt fixtures/train.txt main.py setup.py util.py", "", "", ""),
        ("train_no_test_overlap.jsonl", "", "testset.jsonl", "requirements.txt CONTRIBUTING.md film.mp4"),
        ("a.jsonl", "", "test-00000-of-00001-a09b74b3ef9c3b56.jsonl", ""),
    ],
)
def test_a_folder_means_what_its_names_say(train, val, test, left_out):
    path = folder(*f"{train} {val} {test} {left_out}".split())
    expected = {split: names for split, names in {"train": train, "val": val, "test": test}.items() if names}
    assert splits(Text(path)) == splits(Text("data/**/*")) == expected
    account = module(Text(path)).summary().text(examples=9)
    assert all(f"data/{name}\n" in account + "\n" for name in f"{val} {test} {left_out}".split())


def test_names_above_the_folder_say_nothing():
    folder("train/a.txt", "train/my_test.txt")
    assert splits(Text("data/train")) == {"train": "train/a.txt train/my_test.txt"}


def test_the_other_paths_win_and_a_list_is_taken_as_it_is():
    path = folder("README.md", "other.txt", "test.txt", "train.txt", "val.txt")
    assert splits(Text(path, val_path="data/other.txt")) == {
        "train": "train.txt",
        "val": "other.txt",
        "test": "test.txt",
    }
    assert splits(Text(path, val_path="data/test.txt")) == {"train": "other.txt train.txt", "val": "test.txt"}
    assert "1 file left out, since val_path is set" in str(module(Text(path, val_path="data/test.txt")).summary())
    assert splits(Text([path])) == {"train": "README.md other.txt test.txt train.txt val.txt"}


def test_a_trainer_validates_on_a_split_that_a_name_gave():
    for name in ("train", "val"):
        write(f"data/{name}.txt", name * 9)
    assert fit(module(Text("data")), max_epochs=1, limit_val_batches=1.0).trainer.num_val_batches == [7]


@pytest.mark.filterwarnings("error")
def test_every_source_reads_folders_so():
    for name in ("train", "test"):
        jsonl(f"qa/{name}.jsonl", [{"question": name, "answer": "A"}])
        write(f"chars/{name}.txt", name * 2)
    llmc("shards/x_train_0.bin", range(9))
    llmc("shards/x_val_0.bin", [7, 8])
    for name in ("qa", "chars", "shards"):
        write(f"{name}/README.txt", "A card.")
        write(f"{name}/_SUCCESS", "")
    assert text_of(QA("qa"), "test", seq_len=9) == text_of(QA("qa", format="jsonl"), "test", seq_len=9) == "test\nA|"
    assert text_of(Chars("chars")) == "traintrain"
    assert split_ids(Shards("shards"), "val") == [7, 8]


@pytest.mark.parametrize("names", [("wiki.train.raw", "wiki.valid.raw"), ("train/a.md", "train/b.md", "valid/a.md")])
def test_other_files_laid_out_by_split_are_refused_with_the_paths_to_write(names):
    path = folder(*names, "README.md", "LICENSE")
    with pytest.raises(ConfigError, match="several splits") as caught:
        module(Text(path))
    fixed = eval("Text(" + str(caught.value).split("Write ")[1].split(". To use")[0] + ")")
    assert splits(fixed) == {"train": " ".join(names[:-1]), "val": names[-1]}


def test_a_folder_of_splits_is_no_val_path():
    with pytest.raises(ConfigError, match="val_path='data' holds files of several splits"):
        module(Text(write("a.txt", "some text"), val_path=folder("train.txt", "test.txt")))


@pytest.mark.filterwarnings("error")
def test_a_repository_is_text_without_its_binary_files():
    path = folder("logo.png", "main.py", "package.json")
    py_compile.compile(write("data/util.py", "x = 1"), "data/__pycache__/util.pyc")
    write("data/a.out", b"\x7fELF\0\1")
    assert text_of(Text(path)) == 'main.py|{"text": "package.json"}|x = 1|'
    data = module(Text(path))
    assert "3 files left out as binary" in str(data.summary())
    write("data/last.ckpt", b"\0" * 99)
    module(Text(path)).load_state_dict(data.state_dict())  # a run may write into its own repository


def test_a_script_does_not_make_text_of_a_data_set():
    jsonl("data/rows.jsonl", [{"text": "row"}] * 50)
    with pytest.warns(UserWarning, match="not named as tables .* such as .*make.py"):
        assert text_of(Text(folder("make.py"))) == "row|" * 50


@pytest.mark.parametrize(("train", "test"), [("train.txt", "test.txt"), ("data.json", "test.json")])
def test_nor_does_it_hide_its_splits(train, test):
    for name in (train, test):
        write(f"data/{name}", json.dumps([name] * 50))
    write("data/embeddings.dat", b"\0\1\2" * 9999)
    with pytest.warns(UserWarning, match='format="text"'):
        assert set(splits(Text(folder("a.py", "b.sh", "c.md")))) == {"train", "test"}
    if train == "data.json":
        assert "a.py|" in text_of(Text("data", format="text"))


def test_tables_of_splits_beside_larger_code_do_not_train_as_text():
    write("data/explore.ipynb", "cell " * 9999)
    with pytest.raises(ConfigError, match="several splits"):
        module(Text(folder("train.csv", "test.csv", "model.py")))
    with pytest.warns(UserWarning, match="not named as tables"):
        assert text_of(Text(folder("train.parquet"), exclude="*.csv")) == "train.parquet|"


def advised(error):
    """The source that each "write ..." of an error's message gives."""
    return [eval(f"Text({options})") for options in re.findall(r"write (path=.*?)\.(?: To |$)", str(error))]


@pytest.mark.parametrize(
    ("train", "doubtful", "split"),
    [
        (["corpus.txt"], "valid.txt", "val"),
        (["Emma.txt", "The Great Train Robbery.txt"], "The Turing Test.txt", "test"),
        (["a.jsonl", "b.jsonl"], "test.txt", "test"),
    ],
)
def test_a_text_that_may_be_held_out_is_refused_with_the_way_to_write_each_meaning(train, doubtful, split):
    with pytest.raises(ConfigError, match=f"not certain whether a name such as {doubtful} means a split") as caught:
        module(Text(folder(*train, doubtful, "cover [1].png")))
    training, holding_out = map(splits, advised(caught.value))
    assert training == {"train": " ".join([*train, doubtful])}
    assert holding_out == {"train": " ".join(train), split: doubtful}


def test_the_ways_to_write_each_meaning_leave_out_the_files_of_val_path():
    with pytest.raises(ConfigError, match="such as test.txt means") as caught:
        module(Text(folder("corpus.txt", "test.txt", "valid.txt"), val_path="data/valid.txt"))
    training, holding_out = (splits(dataclasses.replace(s, val_path="data/valid.txt")) for s in advised(caught.value))
    assert training == {"train": "corpus.txt test.txt", "val": "valid.txt"}
    assert holding_out == {"train": "corpus.txt", "val": "valid.txt", "test": "test.txt"}


def test_tables_beside_a_log_and_a_script_are_refused_with_both_ways_on():
    jsonl("data/rows.jsonl", [{"text": "row"}] * 5)
    write("data/run.log", "step\n" * 40)
    with pytest.raises(ConfigError, match='over a tenth of it is tables.*format="text"') as caught:
        module(Text(folder("make.py")))
    assert [text_of(source) for source in advised(caught.value)] == ["row|" * 5]
    assert text_of(Text("data", format="text")).startswith('make.py|{"text": "row"}')


def test_a_folder_that_is_mostly_archives_is_refused():
    write("data/shard-0000.tar.gz", b"\0" * 999)
    with pytest.raises(DataError, match=r"mostly archives.*exclude='\*.tar.gz'"):
        module(Text(folder("README.md", "make.sh")))
    assert text_of(Text("data", exclude="*.tar.gz")) == "README.md|make.sh|"


def test_what_is_held_out_or_left_out_is_logged_in_one_line(caplog):
    module(Text(folder("README.md", "a.jsonl", "test.jsonl")))
    (line,) = caplog.messages
    assert re.fullmatch(
        r"1 file left out as cards .*README.md\); 1 file held out for testing by name .*test.jsonl\).", line
    )


CARD = """---
configs:
- config_name: all
  default: true
  data_files:
  - {split: train, path: [data/**, none/*]}
  - {split: dev, path: checks/*}
  - {split: test, path: holdout/*}
  - {split: extra, path: more.jsonl}
- config_name: small
  data_files: small/*
- config_name: not_downloaded
  data_files: large/*
---
"""


def download():
    write("data/README.md", CARD)
    folder("data/README.md", "data/a.jsonl", "data/test.jsonl", "checks/b.jsonl", "holdout/c.jsonl", "more.jsonl")
    return folder("small/train.jsonl", "make.py")


@pytest.mark.filterwarnings("error")
def test_a_card_decides_the_splits_and_subsets_of_a_folder():
    whole = {"train": "data/a.jsonl data/test.jsonl", "val": "checks/b.jsonl", "test": "holdout/c.jsonl"}
    assert splits(Text(download())) == splits(Text("data", exclude="README.md", subset="all")) == whole
    assert splits(Text("data", subset="small")) == {"train": "small/train.jsonl"}
    assert splits(Text("data", split="extra", val_split="test")) == {"train": "more.jsonl", "val": "holdout/c.jsonl"}
    assert '1 file left out, since no option names the split "extra"' in str(module(Text("data")).summary())
    data = module(Text("data"), eval_sets={"extra": Text("data", split="extra")})
    assert data.summary().splits[-1].tokens == len("more.jsonl|")


def test_a_file_that_a_card_gives_to_training_and_to_testing_is_held_out():
    splits_of_card = "[{split: train, path: '*.jsonl'}, {split: test, path: b.jsonl}]"
    write("data/README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {splits_of_card}\n---\n")
    assert splits(Text(folder("a.jsonl", "b.jsonl"))) == {"train": "a.jsonl", "test": "b.jsonl"}


def test_a_remote_folder_has_a_card_too(s3):
    s3.upload(*(path for path in Path(download()).rglob("*") if path.is_file()))
    assert splits(Text(s3.url("data"), storage_options=s3.options)) == splits(Text("data"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subset": "not_downloaded"}, 'no subset "not_downloaded". Choose from: all, small'),
        ({"split": "tarin"}, 'no split "tarin". Did you mean "train". To go by the names of the files alone'),
        ({"path": "data/small", "subset": "small"}, "has no card"),
        ({"path": "data/more.jsonl", "split": "extra"}, "go with dataset, or with a path that is one folder"),
        ({"path": "data/more.jsonl", "val_path": "data"}, r"several splits \(train, dev, test, extra\)"),
    ],
)
def test_what_a_card_does_not_have_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        module(Text(**{"path": download()} | options))


@pytest.mark.parametrize("card", [CARD, "---\nA rule: above: configs\n---\n", "---\nconfigs: [en, fr]\n---\n"])
def test_a_card_that_matches_no_file_is_passed_over(card):
    write("data/README.md", card)
    assert splits(Text(folder("a.jsonl", "test.jsonl"))) == {"train": "a.jsonl", "test": "test.jsonl"}
    assert splits(Text("data", split="test")) == {"train": "test.jsonl"}


def test_the_folders_of_a_partitioned_export_are_columns():
    pyarrow.parquet.write_to_dataset(
        pa.table({"text": ["a", "a", "b"], "lang": ["en", "de", "de"], "n": [1, 2, 3]}), "data", ["lang", "n"]
    )
    assert text_of(Text("data", template="{lang}:{text}")) == "de:a|de:b|en:a|"
    assert text_of(Text("data", filters=[["lang", "==", "de"], ["n", ">", 2]]), seq_len=1) == "b|"
    write("data/_delta_log/0.json", "{}")
    with pytest.warns(UserWarning, match="Delta table"):
        assert text_of(Text("data")) == "a|b|a|"


def test_what_cannot_be_opened_is_named_or_skipped():
    os.symlink("gone", folder("a.md", "b.md") + "/link.md")
    Path(os.fsdecode(b"data/caf\xe9.md")).write_text("x")
    with pytest.raises(DataError, match="is not UTF-8. Rename it. Or leave it out with exclude"):
        module(Text("data"))
    assert text_of(Text("data", on_error="skip")) == text_of(Text("data", exclude=["caf*", "link.md"])) == "a.md|b.md|"
    assert "2 files left out as unreadable" in str(module(Text("data", on_error="skip")).summary())


def test_a_folder_of_nothing_but_archives_does_not_train_on_its_card():
    with pytest.raises(DataError, match="corpus.zip is not text"):
        module(Text(folder("README.md", "corpus.zip")))


@pytest.mark.parametrize("name", ["AA/wiki_00", "a.jsonl.00", "a.txt"])
def test_jsonl_under_another_name_is_refused_with_both_ways_on(name):
    path = jsonl(f"data/{name}", [{"text": "One."}, {"text": "Two."}])
    for given in (path, "data", ["data"]):
        with pytest.raises(DataError, match=f'{name} looks like JSONL.*format="jsonl".*format="text"'):
            module(Text(given))
        assert text_of(Text(given, format="jsonl")) == "One.|Two.|"
        assert text_of(Text(given, format="text")).startswith('{"text"')


@pytest.mark.parametrize(
    ("kind", "name", "option"),
    [
        (Text, "a.txt", {"column": "body"}),
        (Text, "a.txt", {"template": "{a}"}),
        (Text, "a.txt", {"filters": [["a", "==", 1]]}),
        (Text, "a.jsonl", {"document": "line"}),
        (Text, "a.parquet", {"encoding": "cp1252"}),
        (Shards, "1.txt", {"dtype": "uint16"}),
    ],
)
def test_an_option_with_no_effect_is_an_error(kind, name, option):
    with pytest.raises(ConfigError, match=f"^{next(iter(option))}.* has no effect"):
        module(kind(f"{folder(name)}/{name}", **option))


def test_this_package_and_part_of_the_standard_library_are_corpora():
    sources = sorted((ROOT / "lm_datamodule").rglob("*.py"))
    assert module(Text(ROOT / "lm_datamodule")).summary().splits[0].documents >= len(sources)
    library = Path(sysconfig.get_path("stdlib"), "email")
    assert module(Text(library, on_error="skip")).summary().splits[0].documents > 20


def test_archives_beside_a_script_train_once_they_are_unpacked_as_the_error_advises():
    with tarfile.open(f"{folder('README.md', 'make.sh')}/shard-0.tar", "w") as archive:
        archive.add(write("0.txt", "The data."))
    with pytest.raises(DataError, match="is mostly archives.*unpack them into a new folder and name that"):
        module(Text("data"))
    with tarfile.open("data/shard-0.tar") as archive:
        write("unpacked/0.txt", archive.extractfile("0.txt").read())
    assert text_of(Text("unpacked")) == "The data.|"
