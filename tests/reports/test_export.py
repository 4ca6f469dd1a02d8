import os
from pathlib import Path

import fsspec
import pytest

from lm_datamodule import QA, ConfigError, DataError, LMDataModule, Mix, Shards, Text
from lm_datamodule.cli.main import main
from tests.support import byte_tokenizer, counting, firsts, jsonl, llmc, module, plain, split_ids, write


@pytest.mark.parametrize("as_mix", [False, True])
@pytest.mark.parametrize("format", ["llmc", "lines"])
def test_exported_shards_give_the_same_batches_with_no_tokenizer(format, as_mix):
    source = Text(jsonl("a.jsonl", ({"text": f"doc {i}"} for i in range(300))))
    source = Mix({"web": source, "ids": counting(200, eos_id=7)}, weights={"web": 3, "ids": 1}) if as_mix else source
    options = {"seq_len": 16, "batch_size": 2, "isolate_documents": True}
    data = LMDataModule(source, tokenizer=byte_tokenizer(), val_fraction=0.1, test_fraction=0.1, **options)
    assert len(data.export("out", format=format, shard_tokens=500)) > 5
    back = LMDataModule.from_config("out/data.yaml", [f"{key}={value}" for key, value in options.items()])
    assert back.vocab_size == 260 and plain(back.train_dataloader()) == plain(data.train_dataloader())
    for loader in ("val_dataloader", "test_dataloader"):
        ours, theirs = (plain(getattr(made, loader)()) for made in (data, back))
        assert [batch["targets"] for batch in ours] == [batch["targets"] for batch in theirs]


@pytest.mark.parametrize(("dtype", "first"), [("<u2", 0), ("<u4", 0), ("<u4", 70_000)])
def test_llmc_files_are_written_again_byte_for_byte(dtype, first):
    module(Shards(llmc("a.bin", range(first, first + 999), dtype))).export("out")
    assert Path("out/train_000000.bin").read_bytes() == Path("a.bin").read_bytes()


def test_it_overwrites_only_when_told_and_then_leaves_no_stale_shard():
    module(counting(100)).export("out", shard_tokens=10)
    Path("out/web_train_000001.bin").write_text("mine")
    with pytest.raises(ConfigError, match="exists"):
        module(counting(20)).export("out")
    with pytest.raises(ConfigError, match="being read"):
        module(Shards("out/train*")).export("out", overwrite=True)
    assert len(os.listdir("out")) == 12
    module(counting(20)).export("out", overwrite=True)
    assert sorted(os.listdir("out")) == ["data.yaml", "train_000000.bin", "web_train_000001.bin"]


@pytest.mark.parametrize("name", ["data.yaml", "train_000000.bin", "train_202401.bin"])
@pytest.mark.parametrize("after_an_export", [False, True])
def test_a_users_file_in_the_way_is_never_replaced(name, after_an_export):
    if after_an_export:
        module(counting(20)).export("out")
    write(path := Path("out", name), (path.read_bytes() if path.exists() else b"") + b"seq_len: 8\n")
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    with pytest.raises(ConfigError, match=f"{name} exists, and is not known to be an export's own"):
        module(counting(30)).export("out", overwrite=True)
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == before


def test_a_shard_that_was_edited_in_its_middle_is_never_replaced():
    module(Shards(llmc("a.bin", [1] * 500_000))).export("out")
    llmc("out/train_000000.bin", [i != 250_000 for i in range(500_000)])
    with pytest.raises(ConfigError, match="train_000000.bin exists"):
        module(counting(30)).export("out", overwrite=True)


def test_a_users_file_that_only_looks_like_a_shard_stays():
    write("out/test_202401.txt", "mine")
    for format in ("lines", "llmc"):
        module(counting(20)).export("out", format=format, overwrite=True)
    assert sorted(os.listdir("out")) == ["data.yaml", "test_202401.txt", "train_000000.bin"]


def test_a_failed_export_leaves_the_earlier_one_whole():
    module(counting(20)).export("out")
    with pytest.raises(DataError, match="outside the vocabulary"):
        module(counting(99, vocab_size=50)).export("out", shard_tokens=10, overwrite=True)
    assert sorted(os.listdir("out")) == ["data.yaml", "train_000000.bin"]
    assert split_ids(Shards("out/train*")) == list(range(20))


def test_it_exports_to_a_url(s3, monkeypatch):
    s3.upload(write("out/mine.txt", "mine"))
    os.rename("out", "uploaded")
    module(counting(100)).export(s3.url("out"), shard_tokens=10, storage_options=s3.options)
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    main(
        [
            "export",
            "data=shards",
            f"data.source.path={counting(41).path}",
            "data.val_fraction=0",
            "--out",
            s3.url("out"),
            "--overwrite",
        ]
    )
    keys = [found["Key"] for found in s3.client.list_objects(Bucket=s3.bucket)["Contents"]]
    assert keys == ["out/data.yaml", "out/mine.txt", "out/train_000000.bin"] and not os.path.exists("s3:")
    back = LMDataModule.from_config(s3.url("out/data.yaml"), ["seq_len=4", "batch_size=1", "shuffle=false"])
    assert firsts(back.train_dataloader()) == list(range(0, 40, 4))


def test_an_export_of_the_first_release_opens():
    llmc("out/train_000000.bin", range(41))
    pattern = os.path.abspath("out/train_[0-9][0-9][0-9][0-9][0-9][0-9].bin")
    write("out/data.yaml", f"source:\n  backend: shards\n  vocab_size: null\n  path: {pattern}\nval_fraction: 0.0\n")
    assert split_ids(LMDataModule.from_config("out/data.yaml").source) == list(range(41))


def test_names_that_look_like_patterns_or_like_each_other_read_back():
    module(Mix({"a": counting(41), "a_train_1": counting(21)})).export("out[1]")
    assert [split.tokens for split in LMDataModule.from_config("out[1]/data.yaml", ["seq_len=4"]).summary().splits] == [
        41,
        21,
    ]


def test_loss_masks_are_not_silently_lost():
    with pytest.raises(ConfigError, match="cannot hold the loss masks"):
        module(QA(jsonl("a.jsonl", [{"question": "q", "answer": "a"}]))).export("out")
