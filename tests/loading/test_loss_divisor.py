"""Steps that are spread over ranks and accumulated batches, against one large batch."""

import itertools
import random

import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.nn.functional import cross_entropy

from lm_datamodule import QA, Chat, ConfigError, LMDataModule, Mix, Shards, Text
from tests.support import byte_tokenizer, counting, firsts, jsonl, llmc, module, rows
from tests.training import Recorder, fit, on_ranks, trainer

TEMPLATE = "{% for m in messages %}<sep>{{ m.content }}<end>{% endfor %}"
SOURCES = {
    "padded": QA("a.jsonl"),
    "packed": QA("a.jsonl", pack=True),
    "chat": Chat("a.jsonl", chat_template=TEMPLATE),
    "isolated": Text("a.jsonl"),
    "mix": Mix({"text": Text("a.jsonl"), "qa": QA("a.jsonl", pack=True)}, epoch_rows=36),
    "masked": Mix({"text": Text("a.jsonl"), "qa": QA("a.jsonl")}, epoch_rows=36),
}


@pytest.fixture(autouse=True)
def files():
    rng = random.Random(0)

    def row():
        question, answer = ("".join(rng.choices("abcdef", k=rng.randint(1, most))) for most in (4, 9))
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return {"question": question, "answer": answer, "text": answer, "messages": messages}

    jsonl("a.jsonl", (row() for _ in range(66)))


def data_of(name, batch_size, format="dict"):
    options = {"seq_len": 16, "tokenizer": byte_tokenizer(), "val_fraction": 0, "isolate_documents": name == "isolated"}
    if name == "masked":
        options["eval_sets"] = {"first": QA("a.jsonl", max_documents=4)}
    return LMDataModule(SOURCES[name], batch_size=batch_size, batch_format=format, **options)


class Tiny(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **sizes))

    def logits(self, batch):
        return self.model(batch["input_ids"], position_ids=batch.get("position_ids"), use_cache=False).logits

    def training_step(self, batch):
        if "labels" in batch:
            return self.model(**batch).loss
        total = cross_entropy(self.logits(batch).flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        return total / batch["loss_divisor"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)

    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters()]).numpy()


def large_batches(name, global_batch, accumulate):
    """Two epochs of plain means over each step's rows. Also says whether some step was short."""
    model, data, sizes = Tiny(), data_of(name, global_batch), set()
    data.setup("fit", accumulate=accumulate)
    optimizer = model.configure_optimizers()
    for _ in range(2):
        batches = iter(data.train_dataloader())
        while step := list(itertools.islice(batches, accumulate)):
            sizes.add(len(step))
            batch = {key: torch.cat([b[key] for b in step]) for key in step[0] if torch.is_tensor(step[0][key])}
            optimizer.zero_grad()
            cross_entropy(model.logits(batch).flatten(0, 1), batch["targets"].flatten()).backward()
            optimizer.step()
    return model.weights(), len(sizes) > 1


def _fitted(cases, ranks):
    weights = []
    for name, format, accumulate in cases:
        model = Tiny()
        trainer(max_epochs=2, accumulate_grad_batches=accumulate).fit(model, data_of(name, 6 // ranks, format))
        weights.append(model.weights())
    return weights


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_trainer_gets_the_weights_of_one_large_batch(ranks):
    cases = [(name, ("dict", "hf")[(ranks + steps) % 2], steps) for name in SOURCES for steps in (1, 2, 3, 4)]
    short = set()
    for (name, format, accumulate), found in zip(cases, on_ranks(ranks, _fitted, cases, ranks)[0]):
        expected, has_short_step = large_batches(name, 6, accumulate)
        assert np.abs(found - expected).max() < 2e-6, (name, format, accumulate)
        short |= {name} if has_short_step else set()
    assert short == SOURCES.keys() - {"mix", "masked"}


def test_both_sources_of_the_masked_mix_have_masks():
    assert str(data_of("masked", 6).summary()).count("4 documents masked in training") == 2


@pytest.mark.parametrize("format", ["dict", "hf"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_plain_loop_does_too(name, format):
    model, ranks = Tiny(), [data_of(name, 3, format) for _ in range(2)]
    optimizer = model.configure_optimizers()
    for rank, data in enumerate(ranks):
        data.setup("fit", rank=rank, world_size=2, accumulate=3)
    for _ in range(2):
        batches = zip(*(data.train_dataloader() for data in ranks))
        while step := list(itertools.islice(batches, 3)):
            optimizer.zero_grad()
            for pair in step:
                (sum(map(model.training_step, pair)) / 2 / 3).backward()
            optimizer.step()
    assert np.abs(model.weights() - large_batches(name, 6, 3)[0]).max() < 2e-6


def assert_steps_of(accumulate, batches):
    for at in range(0, len(batches), accumulate):
        step = batches[at : at + accumulate]
        assert {batch["loss_divisor"] for batch in step} == {sum(batch["num_targets"] for batch in step) / accumulate}


def test_a_plain_loop_counts_steps_from_where_it_resumed_and_saves_whole_ones():
    first = data_of("padded", 2)
    next(iter(first.train_dataloader()))
    resumed = data_of("padded", 2)
    resumed.setup("fit", accumulate=3)
    resumed.load_state_dict(first.state_dict())
    begun = list(itertools.islice(resumed.train_dataloader(), 4))
    assert resumed.state_dict()["cursor"]["position"] == 8
    assert_steps_of(3, begun + list(resumed.train_dataloader()))
    assert_steps_of(3, list(resumed.train_dataloader()))
    assert [row.input_ids for row in resumed.trace(1)] == [row for b in begun[:3] for row in b["input_ids"].tolist()]


@pytest.mark.parametrize("workers", [0, 1])
def test_steps_may_straddle_blocks(workers, monkeypatch):
    monkeypatch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 16 * 20)
    data = LMDataModule(SOURCES["padded"], seq_len=16, batch_size=1, tokenizer=byte_tokenizer(), num_workers=workers)
    data.setup("fit", accumulate=7)
    assert_steps_of(7, list(data.train_dataloader()))


def test_plain_windows_with_a_short_last_step():
    data = module(counting(41))
    data.setup("fit", rank=1, world_size=2, accumulate=2)
    assert [batch["loss_divisor"] for batch in data.train_dataloader()] == [4, 4, 4, 4, 2]


@pytest.mark.parametrize(("step_rows", "error"), [(12, 0), (9000, 0.01)])
@pytest.mark.parametrize("kind", ["eos_id", "bos_id", "index"])
def test_isolated_windows_are_counted_or_else_estimated_alike_on_every_layout(kind, step_rows, error):
    rng = np.random.default_rng(0)
    if kind == "index":
        source = Text(jsonl("b.jsonl", ({"text": "a" * size} for size in rng.integers(1, 9, 20_000))))
    else:
        source = Shards(llmc("a.bin", rng.integers(0, 6, 100_000)), **{kind: 0})
    found = set()
    for ranks, accumulate in [(1, 1), (3, 1), (2, 2)]:
        data = module(source, seq_len=8, batch_size=step_rows // ranks // accumulate, isolate_documents=True)
        data.setup("fit", rank=ranks - 1, world_size=ranks, accumulate=accumulate)
        batch = next(iter(data.train_dataloader()))
        found.add(round(batch["loss_divisor"] * ranks * accumulate, 6))
        if ranks == 1:
            targets = batch["num_targets"]
    assert len(found) == 1 and found.pop() == pytest.approx(targets, rel=error, abs=0)


def test_the_divisor_costs_torch_compile_one_more_compilation_at_most():
    graphs = []
    loss = torch.compile(
        lambda batch: batch["targets"].float().sum() / batch["loss_divisor"],
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    data = data_of("padded", 2)
    data.setup("fit", rank=0, world_size=2, accumulate=2)
    assert len({(loss(batch), batch["loss_divisor"])[1] for batch in data.train_dataloader()}) > 4 and len(graphs) <= 2


@pytest.mark.parametrize(("epoch_rows", "batches"), [(10, 8), (3, 4)])
def test_a_mixs_epoch_is_whole_steps_of_the_same_stream(epoch_rows, batches):
    def mixed(rows):
        return module(Mix({"a": counting(101), "b": counting(41, 500)}, epoch_rows=rows))

    model = fit(mixed(epoch_rows), max_epochs=3, accumulate_grad_batches=4)
    assert [seen[:3] for seen in model.seen] == [(i // batches, i % batches, i // 4) for i in range(3 * batches)]
    assert model.rows == firsts(mixed(3 * batches).train_dataloader())


def test_accumulate_must_be_a_count():
    with pytest.raises(ConfigError, match="accumulate=0"):
        module(counting(9)).setup("fit", accumulate=0)


class KeepsBatches(Recorder):
    def training_step(self, batch, batch_idx):
        self.batches = [*getattr(self, "batches", []), batch]
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_callback_may_change_the_accumulation_in_mid_epoch(hook, workers):
    plan = {0: 2, 3: 3, 5: 1, 9: 4}  # by optimizer step

    def change(runner, *_):
        runner.accumulate_grad_batches = plan[max(step for step in plan if step <= runner.global_step)]

    callback, data = Callback(), LMDataModule(QA("a.jsonl"), seq_len=16, batch_size=2, num_workers=workers)
    setattr(callback, hook, change)
    model = fit(
        data, save="a.ckpt", model=KeepsBatches(), max_steps=16, callbacks=[callback], accumulate_grad_batches=2
    )
    steps = [[b for b, seen in zip(model.batches, model.seen) if seen[2] == step] for step in range(16)]
    assert list(map(len, steps)) == [2, 2, 2, 3, 3, 1, 1, 1, 1] + [4] * 7
    assert model.steps == [seen[2] for seen in model.seen]
    for number, step in enumerate(steps):
        assert_steps_of(len(step), step)
        assert [row.input_ids for row in data.trace(number, "a.ckpt")] == rows(step)


class Raises(Callback):
    def on_train_epoch_start(self, runner, _):
        runner.accumulate_grad_batches = 4 if runner.current_epoch else 1


@pytest.mark.parametrize(("callback", "batches"), [(GradientAccumulationScheduler({1: 4}), 8), (Raises(), 10)])
def test_a_mixs_epoch_keeps_its_length_and_its_validation_when_the_accumulation_changes(callback, batches):
    data = module(Mix({"a": counting(101, val_path=counting(5, 500).path)}, epoch_rows=10))
    model = fit(data, max_epochs=3, callbacks=[callback], num_sanity_val_steps=0)
    assert len(model.seen) == 3 * batches and len(model.evaluated) == 3


def test_a_trainer_that_accumulates_must_be_given_the_module():
    with pytest.raises(ConfigError, match="Pass the DataModule itself"):
        fit(data_of("padded", 2).train_dataloader(), max_steps=1, accumulate_grad_batches=2)
    assert fit(data_of("padded", 2).train_dataloader(), max_steps=1).seen
