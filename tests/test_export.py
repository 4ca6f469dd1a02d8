import os
from pathlib import Path

import pytest

from lm_datamodule import QA, ConfigError, LMDataModule, Mix, Shards, Text
from tests.support import byte_tokenizer, counting, jsonl, llmc, module, plain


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


def test_names_that_look_like_patterns_or_like_each_other_read_back():
    module(Mix({"a": counting(41), "a_train_1": counting(21)})).export("out[1]")
    assert [split.tokens for split in LMDataModule.from_config("out[1]/data.yaml", ["seq_len=4"]).summary().splits] == [
        41,
        21,
    ]


def test_loss_masks_are_not_silently_lost():
    with pytest.raises(ConfigError, match="cannot hold the loss masks"):
        module(QA(jsonl("a.jsonl", [{"question": "q", "answer": "a"}]))).export("out")
