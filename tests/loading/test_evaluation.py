import math
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

from lm_datamodule import QA, DataError, LMDataModule, Mix, Shards, Text
from tests.support import PROSE, byte_tokenizer, counting, firsts, jsonl, llmc, module, rows, write
from tests.training import Recorder, forbid_warnings, on_ranks, trainer


def held_out(tokens):
    return counting(9, first=5000, val_path=counting(tokens).path)


def on_every_rank(data, ranks, loader="val_dataloader"):
    found = []
    for rank in range(ranks):
        data.setup("validate", rank=rank, world_size=ranks)
        found.append(list(getattr(data, loader)()))
        assert len(found[-1]) == len(found[0]) == len(getattr(data, loader)())
    return [batch for step in zip(*found) for batch in step]


@pytest.mark.parametrize("seed", range(60))
def test_every_target_counts_once_in_full_batches_that_each_have_one(seed):
    rng = random.Random(seed)
    seq_len, size, ranks = rng.randint(4, 9), rng.randint(1, 4), rng.randint(1, 4)
    tokens, stride = rng.choice([5, 6, 11, 30, 200]) + rng.randrange(3), rng.choice([seq_len, rng.randint(1, seq_len)])
    data = module(held_out(tokens), seq_len=seq_len, batch_size=size, eval_stride=stride)
    batches = on_every_rank(data, ranks)
    assert sorted(t for row in rows(batches, "targets") for t in row if t != -100) == list(range(1, tokens))
    for batch in batches:
        kept = batch["targets"] != -100
        assert kept.shape == (size, seq_len) and batch["num_targets"] == kept.sum() > 0
        assert (batch["input_ids"][kept] + 1 == batch["targets"][kept]).all()
        assert (batch["input_ids"][:, 0] % stride == 0).all()  # filler is a real row too


def test_the_overlap_is_context_only():
    batches = list(module(held_out(8), eval_stride=2).val_dataloader())
    inputs, targets = zip(*sorted(zip(rows(batches), rows(batches, "targets"))))
    assert inputs == ([0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 0])
    assert targets == ([1, 2, 3, 4], [-100, -100, 5, 6], [-100, -100, 7, -100])


def test_any_first_part_is_a_fair_sample_whatever_the_seed():
    first, second = (
        firsts(module(held_out(40_001), seed=seed, shuffle=bool(seed)).val_dataloader()) for seed in (0, 1)
    )
    assert first == second and sorted(first) == list(range(0, 40_000, 4))
    assert np.bincount(np.array(first[:500]) // 8000) == pytest.approx([100] * 5, abs=25)


def small_and_large(**options):
    rng = random.Random(0)
    pairs = jsonl("qa.jsonl", ({"question": f"{i}", "answer": "a" * rng.randint(1, 9)} for i in range(40)))
    sources = {
        "large": Text(write("a.txt", PROSE[:99]), val_path=write("b.txt", PROSE[:50_000])),
        "small": QA(jsonl("t.jsonl", [{"question": "q", "answer": "a"}]), val_path=pairs),
        "one row": Text(write("c.txt", PROSE[:98]), val_path=write("d.txt", "abc")),
    }
    return module(Mix(sources), seq_len=16, tokenizer=byte_tokenizer(), **options)


def test_every_source_comes_early_and_then_in_proportion():
    sources = rows(small_and_large().val_dataloader(), "source_ids")
    assert sources[:3] == [0, 1, 2] and sources[: len(sources) // 2].count(1) in (20, 21)


@pytest.mark.parametrize("isolate", [False, True])
def test_eval_tokens_takes_the_same_whole_rows_of_each_source_on_any_layout(isolate):
    found = set()
    for size, ranks in [(1, 1), (4, 1), (2, 3)]:
        batches = on_every_rank(small_and_large(batch_size=size, eval_tokens=100, isolate_documents=isolate), ranks)
        kept = zip(rows(batches, "source_ids"), map(tuple, rows(batches, "targets")))
        found.add(tuple(sorted(row for row in kept if max(row[1]) >= 0)))
    (kept,) = found
    large, small, one = (sum(t >= 0 for source, row in kept if source == i for t in row) for i in range(3))
    assert (large, one) == (112, 3) and 100 <= small < 110
    assert len(small_and_large(eval_tokens=1e3).predict_dataloader()) == len(small_and_large().val_dataloader())


@pytest.mark.parametrize("options", [{}, {"eos_id": 0}, {"bos_id": 0}])
@pytest.mark.parametrize("split", ["train", "val"])
def test_windows_count_their_targets_without_gathering_them(split, options):
    source = Shards(llmc("a.bin", np.random.default_rng(0).integers(0, 5, 999)), **options)
    data = module(source, seq_len=7, stride=3, eval_stride=5, val_fraction=0.5, isolate_documents=bool(options))
    windows = data.feed.data.rows(split)
    numbers = np.arange(windows.count)
    assert (
        windows.count_targets(numbers).tolist() == (windows.gather(numbers).writable_targets() != -100).sum(1).tolist()
    )


def test_fewer_targets_than_batches_is_an_error():
    with pytest.raises(DataError, match="2 targets, too few for 3 batches"):
        on_every_rank(module(held_out(3)), 3)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize("size", [1, 2])
def test_predict_gives_each_row_once_and_marks_filler(ranks, size):
    batches = on_every_rank(module(held_out(21), batch_size=size), ranks, "predict_dataloader")
    found = list(zip(rows(batches, "row_ids"), rows(batches, "targets")))
    assert [pair for pair in found if pair[0] >= 0] == [(i, list(range(4 * i + 1, 4 * i + 5))) for i in range(5)]
    assert all(targets == [-100] * 4 for row_id, targets in found if row_id < 0)


@pytest.mark.parametrize("ranks", [1, 3, 20])
def test_a_mix_evaluates_every_source_once(ranks):
    pairs = jsonl("qa.jsonl", ({"question": "q", "answer": "ABCDEFG"[i]} for i in range(7)))
    sources = {
        "none": Text(write("a.txt", "no validation")),
        "text": Text(write("b.txt", "train"), val_path=write("c.txt", "abcdefghijklmnopqrstuvwxyz" * 2)),
        "qa": QA(jsonl("t.jsonl", [{"question": "q", "answer": "a"}]), val_path=pairs, pack=True),
    }
    data = module(
        Mix(sources, weights={"none": 1, "text": 0, "qa": 1}), seq_len=7, batch_size=2, tokenizer=byte_tokenizer()
    )
    batches, found = on_every_rank(data, ranks), {1: [], 2: []}
    for source, targets in zip(rows(batches, "source_ids"), rows(batches, "targets")):
        found[source] += [target for target in targets if target != -100]
    assert sorted(found[1]) == sorted([*(b"abcdefghijklmnopqrstuvwxyz" * 2)[1:], 256])
    assert sorted(found[2]) == [*b"ABCDEFG", *[256] * 7]
    data.setup("fit", rank=0, world_size=1)
    assert {tuple(batch) for batch in batches} == {tuple(batch) for batch in data.train_dataloader()}


def _evaluate():
    forbid_warnings()
    found = []
    for tokens in (5, 30):  # 5 tokens are one row: fewer rows than ranks
        source = counting(9, first=5000, val_path=f"ids_0_{tokens}.bin", test_path=f"ids_100_{tokens}.bin")
        data, runner = LMDataModule(source, seq_len=4, batch_size=2), trainer()
        means = [run(Recorder(), data, verbose=False)[0]["mean"] for run in (runner.validate, runner.test)]
        found.append((means, [i for batch in runner.predict(Recorder(), data) for i in batch if i >= 0]))
    return found


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_trainer_logs_the_exact_mean(ranks):
    for first, tokens in [(5000, 9), (0, 5), (100, 5), (0, 30), (100, 30)]:
        counting(tokens, first)
    results = on_ranks(ranks, _evaluate)
    for case, (tokens, count) in enumerate([(5, 1), (30, 8)]):
        assert all(result[case][0] == pytest.approx([tokens / 2, 100 + tokens / 2]) for result in results)
        assert sorted(i for result in results for i in result[case][1]) == list(range(count))


class LogsItsTargets(Recorder):
    def validation_step(self, batch):
        targets = batch.get("targets", batch.get("shift_labels"))
        weight = batch.get("num_targets") or batch["num_items_in_batch"]
        mean = (targets[targets != -100] % 5).float().mean()
        self.log("mean", mean, batch_size=weight, sync_dist=True, on_step=False, on_epoch=True)

    def training_step(self, batch):
        self.validation_step(batch)
        return self.weight.sum() * 0


def _means_in_each_precision():
    means = []
    for precision, format in [("32-true", "dict"), ("bf16-mixed", "dict"), ("bf16-true", "hf"), ("16-true", "dict")]:
        data = LMDataModule(held_out(60_002), seq_len=30, batch_size=1, batch_format=format)
        means.append(trainer(precision=precision).validate(LogsItsTargets(), data, verbose=False)[0]["mean"])
    runner = trainer(precision="bf16-true", max_epochs=1)
    runner.fit(LogsItsTargets(), LMDataModule(counting(6001), seq_len=30, batch_size=1, val_fraction=0))
    return means, runner.callback_metrics["mean"].item(), len(data.val_dataloader())


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_logged_mean_is_right_in_every_precision(ranks):
    held_out(60_002), counting(6001)
    evaluated, trained, batches = on_ranks(ranks, _means_in_each_precision)[0]
    assert evaluated == pytest.approx([120_001 / 60_001] * 4, rel=1e-6) and trained == pytest.approx(2, rel=1e-6)
    assert batches > 1000


class Pretrained(LightningModule):
    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def setup(self, stage):
        self.metrics = self.trainer.datamodule.metrics()

    def validation_step(self, batch):
        logits = self.model(batch["input_ids"]).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="none")
        self.log("logged", losses.sum() / batch["loss_divisor"], batch_size=batch["num_targets"], sync_dist=True)
        self.metrics.update(losses, batch)

    def on_validation_epoch_end(self):
        self.log_dict(self.metrics.compute(), sync_dist=True)


def _results(path, settings):
    model, results = Pretrained(), []
    for size, stride in settings:
        data = LMDataModule(Text("train.txt", val_path=path), seq_len=32, batch_size=size, eval_stride=stride)
        results += trainer().validate(model, data, verbose=False)
    return results


@torch.no_grad()
def direct_results(model, ids, stride, text):
    losses = []
    for start in range(0, len(ids), stride):
        window = torch.tensor(ids[start : start + 33])
        if len(losses) < len(ids) - 1:
            found = torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0], window[1:], reduction="none")
            losses += found[len(losses) - start :].tolist()
    loss = sum(losses) / len(losses)
    bits_per_byte = sum(losses[:-1]) / math.log(2) / len(text.encode())  # EOS is no text
    return {"logged": loss, "loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_pretrained_models_logged_loss_and_metrics_are_the_true_ones(ranks):
    write("train.txt", "unused")
    text = " naïve 😀 " + PROSE[:700]
    ids = [*LMDataModule(Text(write("val.txt", "A" + text))).encode("A" + text), 50256]
    model = Pretrained().model
    expected = [pytest.approx(direct_results(model, ids, stride, text), rel=3e-6) for stride in (32, 20)] * 2
    assert on_ranks(ranks, _results, "val.txt", [(1, 32), (1, 20), (3, 32), (3, 20)]) == [expected] * ranks
