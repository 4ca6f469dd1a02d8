import copy
import dataclasses
import io
import itertools
import json
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from lm_datamodule import QA, Chars, Chat, ConfigError, LMDataModule, Mix, Shards, Text
from lm_datamodule.options import Options
from tests.servers import SECRET
from tests.support import byte_tokenizer, counting, jsonl, text_of, write
from tests.training import Recorder

YAML = """
_target_: lm_datamodule.LMDataModule
source: {backend: qa, path: train.jsonl}
seq_len: 64
stride: ${.seq_len}
"""


def test_yaml_with_overrides():
    overrides = ["seq_len=512", "source.pack=true", "+seed=3", "~source.path", "source.path=[a.csv,b.csv]"]
    data = LMDataModule.from_config(write("a.yaml", YAML), overrides)
    assert data.source == QA(["a.csv", "b.csv"], pack=True)
    assert (data.seq_len, data.options.stride, data.options.seed) == (512, 512, 3)


def test_a_config_may_stand_under_data_and_refer_to_the_rest():
    whole = {"length": 7, "data": {"source": {"backend": "text", "path": "a"}, "seq_len": "${length}"}, "other": "???"}
    for config in (whole, OmegaConf.create(whole), OmegaConf.create(whole).data):
        assert LMDataModule.from_config(config, ["seed=1"]).seq_len == 7


def test_a_mapping_may_hold_objects():
    config = {"source": Mix({"a": Text("a.txt")}), "tokenizer": byte_tokenizer()}
    data = LMDataModule.from_config(config, ["source.sources.a.column=body", "source.weights.a=2"])
    assert data.source == Mix({"a": Text("a.txt", column="body")}, weights={"a": 2}) and data.vocab_size == 260


def test_how_overrides_are_quoted():
    def source(override):
        return LMDataModule.from_config(OmegaConf.create(YAML), [override]).source

    assert source("source.sep_token='[SEP]'").sep_token == "[SEP]"
    assert source("source.sep_token='<|sep|>'").sep_token == "<|sep|>"
    assert source("source.template='Q: {question}\nA:'").template == "Q: {question}\nA:"
    assert source(r"source.sep_token='\n'").sep_token == "\\n"
    for unquoted in ("source.sep_token=[SEP]", "source.sep_token=<|sep|>", "source.template=Q: {question}"):
        with pytest.raises(ConfigError, match="quote .*twice"):
            source(unquoted)


def test_hydra_instantiates_it():
    assert hydra.utils.instantiate(OmegaConf.create(YAML)).source == QA("train.jsonl")
    bare = OmegaConf.create({"_target_": "lm_datamodule.LMDataModule", "tokenizer": "gpt2"})
    for source in (Chars(Path("a")), Mix({"a": QA(["x"]), "b": Shards("y", storage_options={"anon": True})})):
        assert hydra.utils.instantiate(bare, source=source).source == source
    assert hydra.utils.instantiate(OmegaConf.create(YAML), source=Chars("a")).source == Chars("a")
    nested = {"_target_": "lm_datamodule.Mix", "sources": {"a": {"_target_": "lm_datamodule.Text", "path": ["x", "y"]}}}
    config = OmegaConf.create({"_target_": "lm_datamodule.LMDataModule", "source": nested})
    assert (
        hydra.utils.instantiate(config).source
        == LMDataModule.from_config(config).source
        == Mix({"a": Text(["x", "y"])})
    )


@pytest.mark.parametrize("group", ["text", "chars", "shards", "qa", "chat", "pairs", "tokenized", "mix"])
def test_a_users_hydra_app_finds_each_group(group):
    write("app/config.yaml", "defaults:\n  - data: text\n  - _self_\n")
    overrides = {
        "mix": ["+data.source.sources.a={backend:text,path:a}"],
        "chat": ["data.source.path=a", "data.tokenizer=gpt2"],
        "pairs": ["data.source.path=a", "data.tokenizer=gpt2"],
    }.get(group, ["data.source.path=a"])
    with hydra.initialize_config_dir(str(Path("app").absolute()), version_base=None):
        config = hydra.compose("config", [f"data={group}", "+data.seq_len=9", *overrides])
    data = hydra.utils.instantiate(config.data)
    assert (data.source.backend, data.seq_len) == (group, 9)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Halved(Text):
    """A user's own source, with an option of its own."""

    divisor: int = 2

    def open(self, context):
        return Text(self.path, fraction=1 / self.divisor).open(context)


def test_a_subclass_of_a_source_stays_itself():
    class Local(Text):
        pass

    for source in (Halved("a", divisor=3), Local("a"), Mix({"a": Halved("a"), "b": Text("b")})):
        assert LMDataModule.from_config({"source": source}, ["seed=1"]).source == source
        assert LMDataModule(**LMDataModule(source).hparams).source == source
        assert hydra.utils.instantiate({"_target_": "lm_datamodule.LMDataModule"}, source=source).source == source
    write("a.yaml", f"source: {{_target_: {__name__}.Halved, path: {jsonl('a.jsonl', [{'text': 'abcd'}] * 8)}}}")
    assert text_of(LMDataModule.from_config("a.yaml", ["source.divisor=4"]).source) == "abcd|" * 2
    for target, message in [("nowhere.Gone", "cannot be imported"), ("os.getcwd", "is no source")]:
        with pytest.raises(ConfigError, match=message):
            LMDataModule({"_target_": target, "path": "a"})


def test_lightning_cli(monkeypatch):
    write("a.yaml", f"data:\n  source: {{backend: shards, path: {counting(101).path}}}\n  seq_len: 4\n")
    quiet = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    words = ["fit", "--config=a.yaml", "--data.batch_size=2", "--data.source.vocab_size=101", "--trainer.max_steps=3"]
    plan = [
        "--data.max_tokens=1e3",
        "--data.phases=[{after_tokens: 1e2, seq_len: 2}]",
        "--data.skip=[{step: 1, steps: 1}]",
    ]
    monkeypatch.setattr(sys, "argv", ["app", *words, *plan, *quiet])
    cli = LightningCLI(Recorder, LMDataModule)
    assert len(cli.model.rows) == 6 and cli.datamodule.vocab_size == 101
    assert (
        LMDataModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path).source
        == cli.datamodule.source
    )


def test_hparams_are_plain_and_hold_no_credentials():
    options = {"key": "SECRET", "client_kwargs": {"endpoint_url": "http://127.0.0.1:1", "aws_session_token": "SECRET"}}
    remote = Shards(["https://me:SECRET@127.0.0.1:1/a.bin?sig=SECRET", Path("b.bin")], storage_options=options)
    data = LMDataModule(Mix({"a": remote}, weights={"a": np.float32(1)}), seq_len=np.int64(4), cache_dir=Path("c"))
    torch.save(dict(data.hparams), file := io.BytesIO())
    file.seek(0)
    source = LMDataModule(**torch.load(file, weights_only=True)).source.sources["a"]
    assert source.path == ["https://127.0.0.1:1/a.bin", "b.bin"]
    assert source.storage_options == {"client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}}
    assert b"SECRET" not in file.getvalue() and "SECRET" not in f"{data} {data.source!r}"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LMDataModule(Text("a"), seqlen=4), 'LMDataModule has no option "seqlen". Did you mean "seq_len"'),
        (lambda: Text("a", colum="b"), 'Text has no option "colum". Did you mean "column"'),
        (lambda: LMDataModule({"backend": "txt", "path": "a"}), 'Did you mean "text"'),
        (lambda: LMDataModule({"path": "a"}), "needs backend"),
        (lambda: LMDataModule("corpus/"), "Text\\('corpus/'\\)"),
        (lambda: LMDataModule(Text("a"), seq_len="4"), "seq_len must be a whole number, not '4'"),
        (lambda: LMDataModule(Text("a"), seq_len=True), "seq_len must be a whole number"),
        (lambda: LMDataModule(Text("a"), shuffle="no"), "shuffle must be true or false"),
        (lambda: LMDataModule(Text("a"), batch_size=0), "batch_size must be at least 1"),
        (lambda: LMDataModule(Text("a"), val_fraction=10), "must be below 1"),
        (lambda: LMDataModule(Text("a"), seq_len=4, eval_stride=5), "would skip targets"),
        (lambda: LMDataModule(Text("a"), batch_format="tupel"), 'Did you mean "tuple"'),
        (lambda: LMDataModule(Text("a"), batch_format="hf"), "Set tokenizer"),
        (lambda: LMDataModule(Text("a"), cache_limit="lots"), "not a size"),
        (lambda: Text(), "either path .files. or dataset. Give one of them.$"),
        (lambda: Text("a", dataset="b"), "not both"),
        (lambda: Text("a", revision="b"), "goes with dataset"),
        (lambda: Text("a", fraction=0), "fraction must be above 0"),
        (lambda: Text("a", encoding="utf-9"), "not a text encoding"),
        (lambda: Shards("a", encoding="utf-9"), "not a text encoding"),
        (lambda: Shards("a", dtype="float32"), "dtype cannot be"),
        (lambda: LMDataModule.from_config("nowhere.yaml"), "nowhere.yaml cannot be read"),
        (lambda: LMDataModule.from_config(write("a.yaml", "a: 1\nb: [")), "a.yaml, line 2"),
        (lambda: LMDataModule.from_config({"source": {"backend": "text", "path": "???"}}), "source.path needs a value"),
        (lambda: LMDataModule.from_config({"seq_len": 4}), "needs a source"),
    ],
)
def test_a_mistake_fails_at_once_and_says_what_to_write(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


URL = f"s3://me:{SECRET}@bucket/a.jsonl?signature={SECRET}"
WITH_SECRETS = [{"train": URL}, [[URL]], [{"backend": "text", "storage_options": {"secret": SECRET}}], {"key": SECRET}]


@pytest.mark.parametrize("kind", [Text, Chat, Shards, Mix, LMDataModule])
def test_a_value_of_the_wrong_type_is_quoted_without_its_secrets(kind):
    usual = {Mix: {"sources": {"a": Text("a")}}, LMDataModule: {"source": Text("a")}}.get(kind, {"path": "a"})
    names = [field.name for field in dataclasses.fields(Options if kind is LMDataModule else kind)]
    refused = 0
    for name, value in itertools.product(dict.fromkeys([*usual, *names]), [*WITH_SECRETS, URL]):
        try:
            kind(**usual | {name: value})
        except ConfigError as error:
            assert SECRET not in str(error), (name, value)
            refused += 1
    assert refused > 3 * len(names)


def test_a_data_sets_url_is_stored_without_its_secrets():
    assert SECRET not in str(LMDataModule(Text(dataset=URL)).hparams)


@pytest.mark.parametrize(
    "edit",
    [
        "data.source.weights.update(a=5)",
        "data.source.weights['a'] = 5",
        "data.source.sources.pop('a')",
        "data.source.sources['a'].filters[0][2] = 5",
        "data.source.phases.append({})",
        "data.options.skip[0]['step'] = 5",
        "data.options.eval_sets.clear()",
        "data.max_tokens = 5",
        "data.seq_len = 5",
        "data.source = None",
        "data.hparams.seed = 5",
    ],
)
def test_an_edit_that_would_change_nothing_is_refused(edit):
    weights, phases = {"a": 1}, [{"after_tokens": 9, "weights": {"a": 2}}]
    source = Mix({"a": Text("a", filters=[["n", "<", 1]])}, weights=weights, phases=phases)
    data = LMDataModule(source, skip=[{"step": 1, "steps": 1}], eval_sets={"b": Text("b")})
    before, weights["a"] = json.dumps(data.hparams), 7
    with pytest.raises(ConfigError, match="Make a new LMDataModule"):
        exec(edit, {"data": copy.deepcopy(data)})
    assert json.dumps(data.hparams) == before and data.source.weights == {"a": 1}


def test_a_subclass_may_keep_attributes_with_the_names_of_options():
    class Keeps(LMDataModule):
        def __init__(self, seed):
            super().__init__(Text("a"), seed=seed)
            self.seed = seed
            self.save_hyperparameters()

    assert Keeps(3).seed == Keeps(3).hparams.seed == 3
