"""`eval_sets` and `eval_seq_len`, under both Trainers."""

import datasets
import pytest
import torch
from hydra.utils import instantiate
from torch.nn.functional import cross_entropy

from lm_datamodule import QA, Chars, Chat, ConfigError, DataError, LMDataModule, Mix, Pairs, Text
from lm_datamodule.cli.main import main
from tests.integrations.test_transformers import trainer_of
from tests.loading.test_loss_divisor import Tiny
from tests.support import PLAIN_CHAT, PROSE, byte_tokenizer, counting, jsonl, module, plain, rows, spelt, write
from tests.training import on_ranks, trainer

SETS = {"wiki": Text("wiki.txt"), "sums": QA("sums.jsonl")}


@pytest.fixture(autouse=True)
def files():
    write("a.txt", PROSE[:4000])
    write("b.txt", PROSE[4000:6000])
    write("wiki.txt", PROSE[9000:9500])
    jsonl("sums.jsonl", ({"question": f"{n}+1", "answer": f"{n + 1}"} for n in range(11)))


def made(source=None, **options):
    usual = {"seq_len": 16, "batch_size": 4, "val_fraction": 0.1, "tokenizer": byte_tokenizer(), "eval_sets": SETS}
    return LMDataModule(source or Text("a.txt"), **usual | options)


def mix():
    return Mix({"a": Text("a.txt"), "b": Text("b.txt")})


def targets(batches):
    return sorted(target for row in rows(batches, "targets") for target in row if target >= 0)


def test_each_set_is_evaluated_whole_after_the_runs_own_validation_and_changes_nothing_else():
    data, without = made(), made(eval_sets=None)
    own, wiki, sums = data.val_dataloader()
    assert data.val_names == ["val", "wiki", "sums"] and without.val_names == ["val"]
    assert plain(own) == plain(without.val_dataloader())
    assert plain(data.train_dataloader()) == plain(without.train_dataloader())
    assert targets(wiki) == sorted([*PROSE[9000:9500].encode()[1:], data.eos_id])
    assert targets(sums) == sorted(token for n in range(11) for token in [*str(n + 1).encode(), data.eos_id])
    assert {batch["eval_set"] for batch in wiki} == {"wiki"}
    assert [batch["references"] for batch in data.prompt_dataloader("sums")][-1] == ["9", "10", "11"]
    assert 40 <= len(targets(made(eval_tokens=40).val_dataloader()[1])) < 56
    assert [(line.source, line.split, line.documents) for line in data.summary().splits[2:]] == [
        ("wiki", "eval", 1),
        ("sums", "eval", 11),
    ]


def test_a_set_has_the_keys_of_the_runs_batches():
    data = made(QA("sums.jsonl", pack=True), eval_sets={"wiki": SETS["wiki"]}, batch_size=1)
    own, wiki = (next(iter(loader)) for loader in data.val_dataloader())
    assert wiki.keys() == own.keys() | {"eval_set"}


@pytest.mark.parametrize("length", [4, 32, 256])
@pytest.mark.parametrize("source", [Text("a.txt"), Text("a.txt", pack=True), Chars("a.txt", alphabet="bytes")])
def test_eval_seq_len_shapes_evaluation_alone(source, length):
    data, usual = (made(source, eval_sets=None, test_fraction=0.1, eval_seq_len=own) for own in (length, None))
    for loader, expected in (
        (data.val_dataloader(), usual.val_dataloader()),
        (data.test_dataloader(), usual.test_dataloader()),
    ):
        assert {batch["input_ids"].shape for batch in loader} == {(max(1, 64 // length), length)}
        assert targets(loader) == targets(expected)
    next(iter(usual.train_dataloader()))
    data.load_state_dict(usual.state_dict())
    assert plain(data.train_dataloader()) == plain(usual.train_dataloader())


def test_examples_are_fitted_to_eval_seq_len():
    path = jsonl("long.jsonl", [{"question": "Q", "answer": "a" * 20}])
    data = made(QA("sums.jsonl", val_path=path), eval_sets={"same": QA(path)}, eval_seq_len=24, batch_size=1)
    assert [spelt(rows(loader, "targets")[0]) for loader in data.val_dataloader()] == ["." + "a" * 20 + "|.."] * 2
    with pytest.raises(
        DataError, match='set "same": .*long.jsonl, line 1: .*eval_seq_len=8 takes 9. Raise eval_seq_len'
    ):
        made(eval_sets={"same": QA(path, overlong="error")}, eval_seq_len=8).prepare_data()


class Judged(Tiny):
    def __init__(self, data):
        super().__init__()
        self.metrics, self.results = data.metrics(), []

    def losses(self, batch):
        return cross_entropy(self.logits(batch).transpose(1, 2), batch["targets"], reduction="none")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.metrics.update(self.losses(batch), batch)

    def on_validation_epoch_end(self):
        self.results.append({key: value.item() for key, value in self.metrics.compute().items()})
        self.metrics.reset()


def plain_loss(loader):
    model = Judged(made())
    with torch.no_grad():
        return sum(model.losses(batch).sum().item() for batch in loader) / len(targets(loader))


def _judged_by_lightning(val_fraction):
    model = Judged(data := made(mix(), val_fraction=val_fraction, eval_seq_len=8))
    trainer(max_steps=1, val_check_interval=1, num_sanity_val_steps=-1).fit(model, data)
    return model.results


@pytest.mark.parametrize(("ranks", "val_fraction"), [(1, 0.1), (2, 0.1), (1, 0)])
def test_metrics_give_each_set_apart_from_the_runs_own_figures(ranks, val_fraction):
    before, after = on_ranks(ranks, _judged_by_lightning, val_fraction)[0]
    data = made(mix(), val_fraction=val_fraction, eval_seq_len=8)
    for name, loader in zip(data.val_names, data.val_dataloader()):
        assert before[f"{name}/loss".removeprefix("val/")] == pytest.approx(plain_loss(loader), rel=1e-5)
    assert {"wiki/perplexity", "sums/bits_per_byte"} <= after.keys() and after["wiki/loss"] < before["wiki/loss"]
    assert ("loss" in after) == ("loss/b" in after) == bool(val_fraction)


def _judged_by_transformers(val_fraction):
    judge = trainer_of(made(val_fraction=val_fraction, eval_seq_len=8, batch_format="hf"))
    return judge.evaluate(), judge.evaluate("sums")


@pytest.mark.parametrize(("ranks", "val_fraction"), [(2, 0.1), (1, 0)])
def test_the_trainer_of_transformers_gives_them_too(ranks, val_fraction):
    together, alone = on_ranks(ranks, _judged_by_transformers, val_fraction)[0]
    data = made(val_fraction=val_fraction, eval_seq_len=8)
    names = [f"eval_{name}_loss".replace("_val_", "_") for name in data.val_names]
    found = {name: value for name, value in together.items() if name.endswith("loss")}
    assert found == pytest.approx(dict(zip(names, map(plain_loss, data.val_dataloader()))), rel=1e-5)
    assert alone["eval_loss"] == pytest.approx(together["eval_sums_loss"])


def test_sets_come_from_yaml_overrides_hydra_and_a_checkpoint():
    write("data.yaml", "source: {backend: text, path: a.txt}\neval_sets:\n  wiki: {backend: text, path: b.txt}\n")
    overrides = ["eval_sets.wiki.path=wiki.txt", "eval_sets.sums={backend: qa, path: sums.jsonl}"]
    assert LMDataModule.from_config("data.yaml", overrides).options.eval_sets == SETS
    config = {"_target_": "lm_datamodule.LMDataModule", "source": {"backend": "text", "path": "a.txt"}}
    assert instantiate(config, eval_sets=SETS).options.eval_sets == SETS
    fitter = trainer(max_steps=1, limit_val_batches=0)
    fitter.fit(Tiny(), made())
    fitter.save_checkpoint("run.ckpt")
    assert LMDataModule.load_from_checkpoint("run.ckpt", tokenizer=byte_tokenizer()).options.eval_sets == SETS


def test_the_command_line_trains_and_prints_each_set(capsys):
    tiny = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu", "model.width=16", "trainer.max_steps=2"]
    data = ["data=text", "data.source.path=a.txt", "data.seq_len=8", "data.eval_seq_len=16"]
    main(["train", *tiny, *data, "data.eval_sets.wiki={backend: text, path: wiki.txt}"])
    printed = capsys.readouterr().out
    assert "validation loss: " in printed and "validation loss of wiki: " in printed


def test_a_set_takes_the_named_split_of_a_data_set_or_a_whole_folder():
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    write("tests/test.txt", "ab")
    write("tests/val.txt", "cd")
    write("books/a.txt", "ef")
    sets = {"named": Text(dataset=datasets.DatasetDict(splits), split="test"), "whole": Text("books")}
    sets["folder"] = Text("tests", split="test")
    found = [spelt(targets(loader)) for loader in made(eval_sets=sets, val_fraction=0).val_dataloader()]
    assert found == ["est|", "f|", "b|"]
    with pytest.raises(ConfigError, match='set "x": say which split'):
        made(eval_sets={"x": Text(dataset=datasets.DatasetDict(splits))})
    with pytest.raises(ConfigError, match='set "x": .*holds files of several splits .* or set split'):
        made(eval_sets={"x": Text("tests")}).prepare_data()
    write("tests/train.txt", "gh")
    (loader,) = made(eval_sets={"x": Text("tests", split="train")}, val_fraction=0).val_dataloader()
    assert spelt(targets(loader)) == "h|"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_sets": {"val": SETS["wiki"]}}, "that of a split"),
        ({"eval_sets": {"x": mix()}}, 'set "x": it is a Mix'),
        ({"eval_sets": {"x": Text("wiki.txt", stream=True)}}, "a stream cannot be evaluated whole"),
        ({"eval_sets": {"x": Text("wiki.txt", val_path="b.txt")}}, "val_path has no effect"),
        ({"eval_sets": {"x": "wiki.txt"}}, 'set "x": source must be one such as'),
        ({"eval_sets": {"x": Chars("wiki.txt")}}, 'set "x": its vocabulary'),
        ({"eval_sets": {"x": Chat("sums.jsonl", chat_template=PLAIN_CHAT)}, "tokenizer": None}, "Set tokenizer"),
        ({"eval_sets": {"x": Text("a.txt")}}, 'a.txt is in the evaluation set "x", but the same content trains'),
        ({"eval_sets": Text("wiki.txt")}, "takes sources by name"),
        ({"batch_format": "tuple"}, "cannot say which set"),
        ({"eval_seq_len": 8, "eval_stride": 9}, "Make it 8 or less"),
    ],
)
def test_what_cannot_be_a_set_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        made(**options).prepare_data()


def test_token_files_that_train_are_no_set_and_pairs_need_a_loss():
    with pytest.raises(ConfigError, match='copy.bin is in the evaluation set "x", but the same content trains'):
        module(counting(99), eval_sets={"x": counting(99, name="copy.bin")})
    with pytest.raises(ConfigError, match="Set tokenizer"):
        module(counting(99), eval_sets=SETS)
    with pytest.raises(ConfigError, match="compute_loss with pair_sums"):
        trainer_of(made(eval_sets={"x": Pairs("pairs.jsonl")}, batch_format="hf"))
