import collections
import re

import pytest

from lm_datamodule import QA, LMDataModule, Mix, Text
from lm_datamodule.reports.page import page
from tests.support import byte_tokenizer, counting, jsonl, module, write


def planned(**options):
    pairs = jsonl("a.jsonl", [{"question": "qq", "answer": "a"}] * 9)
    source = Mix(
        {"web": Text(write("a.txt", "word " * 160)), "code": Text(write("b.txt", "x" * 57)), "qa": QA(pairs)},
        weights={"web": 3, "code": 1, "qa": 0},
        phases=[{"after_tokens": 1600, "weights": {"web": 1, "code": 1, "qa": 2}}],
        max_passes={"code": 2},
    )
    phases = [
        {"after_tokens": 0, "seq_len": 2, "batch_size": 4},
        {"after_tokens": 200, "seq_len": 4},
        {"after_tokens": 900},
    ]
    plan = {"max_tokens": 2400, "phases": phases, "skip": [{"step": 30, "steps": 5}]} | options
    return module(source, seq_len=8, batch_size=2, tokenizer=byte_tokenizer(), **plan)


def test_the_summary_of_a_plan_is_what_the_run_then_takes():
    data = planned()
    run, batches = data.summary().run, list(data.train_dataloader())
    tokens, targets = collections.Counter(), collections.Counter()
    for batch in batches:
        for source, line in zip(batch["source_ids"].tolist(), batch["targets"]):
            tokens[source] += len(line)
            targets[source] += int((line != -100).sum())
    assert (run.steps, run.tokens) == (len(batches), data.tokens_seen)
    assert [use.tokens for use in run.sources] == [tokens[i] for i in range(3)]
    assert [use.loss_share for use in run.sources] == pytest.approx([targets[i] / targets.total() for i in range(3)])
    assert [use.passes for use in run.sources][1:] == [2, tokens[2] / 8 / 9]
    assert [use.bytes_per_token for use in run.sources] == pytest.approx([800 / 801, 57 / 58, 4 / 5])
    shapes = [(phase.batch_size, phase.seq_len) for phase in run.phases for _ in range(phase.steps)]
    assert shapes == [tuple(batch["input_ids"].shape) for batch in batches]
    assert [phase.first_step for phase in run.phases] == [0, 25, 69]
    assert re.search(r"The run: 2,408 tokens in 163 optimizer steps\n.*\nweb +1,", str(data.summary()))


def test_the_page_plots_shape_and_mix_on_one_axis():
    data = planned(skip=None, max_tokens=3200)
    assert [tokens for tokens, _ in data.summary().run.shares] == [0, 432, 1600]
    shape, mix = re.findall("<svg.*?</svg>", page(data.feed.data, data.summary(), []))[:2]
    axis = r'<text x="([\d.]+)" y="1[48]6.0" text-anchor="middle">(.*?)<'
    assert re.findall(axis, shape) == re.findall(axis, mix) and re.findall(axis, mix)[-1] == ("930.0", "3.21k")


def test_a_trillion_tokens_are_summarised_with_no_walk():
    source = Mix({"a": counting(801), "b": counting(81, 1000)}, temperature=2, max_passes={"b": 1e6})
    run = LMDataModule(source, seq_len=8, val_fraction=0, max_tokens=1e12).summary().run
    assert run.tokens == 10**12 and [use.passes for use in run.sources] == [1.25e9 - 1e5, 1e6]


def test_rows_that_fill_no_batch_are_still_summarised():
    summary = LMDataModule(counting(9), seq_len=4, batch_size=8, val_fraction=0).summary()
    assert (summary.splits[0].rows, summary.steps_per_epoch, summary.run) == (2, 0, None)
    assert "Use batch_size=2" in str(summary)
