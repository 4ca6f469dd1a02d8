"""Phases beside none, the summary of a long plan, and packed documents."""

import itertools
import shutil
import time
from functools import partial

from benchmarks.measure import compare, fresh, peak_megabytes, report, timed
from lm_datamodule import LMDataModule, Mix, Shards, Text
from lm_datamodule.reports.summary import document_lengths

TOKENS = 400_000_000


def tokens_per_second(source, **options):
    data, started = LMDataModule(source, max_tokens=TOKENS, **options), time.perf_counter()
    for _ in data.train_dataloader():
        pass
    return data.tokens_seen / 1e6 / (time.perf_counter() - started)


def long_plan(shards):
    sources = {path.stem: Shards(path, dtype="uint16") for path in shards}
    anneal = {"after_tokens": 9e11, "weights": dict(zip(sources, itertools.count(1)))}
    caps = {name: 500 * number for number, name in enumerate(list(sources)[1:], 1)}
    return LMDataModule(
        Mix(sources, temperature=2, max_passes=caps, phases=[anneal]),
        seq_len=8192,
        max_tokens=1e12,
        phases=[{"after_tokens": 1e9 * i, "seq_len": 1024, "batch_size": 8 * i + 8} for i in range(8)],
        skip=[{"step": 10_000 * i, "steps": 300} for i in range(1, 20)],
    )


def packing_cost(folder, cache):
    shutil.rmtree(cache, ignore_errors=True)
    LMDataModule(Text(folder), cache_dir=cache).prepare_data()
    return peak_megabytes(LMDataModule(Text(folder, pack=True), seq_len=2048, cache_dir=cache).prepare_data)


def run(corpora, runs):
    shards = sorted(corpora.shards(8).glob("*.bin"))
    source = Shards(shards, dtype="uint16")
    phases = [{"after_tokens": TOKENS * i / 8, "seq_len": 1024, "batch_size": 32 + 8 * (i % 2)} for i in range(8)]
    corpora.warm(*shards)
    contenders = {
        "8 phases of 1,024, cut from 8,192": partial(tokens_per_second, source, seq_len=8192, phases=phases),
        "no phases, 32 x 1024": partial(tokens_per_second, source, seq_len=1024, batch_size=32),
    }
    compare(f"A run of {TOKENS:,} tokens", "million tokens/s", contenders, runs)

    seconds = [timed(lambda: str(long_plan(shards).summary(ranks=64))) for _ in range(runs)]
    report("The summary of 10^12 tokens, with phases, caps and skips", "seconds", {"8 sources": seconds}, ratios=False)

    print("\nPacked documents of the prose (positions filled; a bound on any packing; targets kept)")
    for seq_len in (1024, 2048, 4096, 8192):
        data = LMDataModule(Text(corpora.prose(), pack=True), seq_len=seq_len, batch_size=1, val_fraction=0)
        targets = [batch["num_targets"] for batch in data.train_dataloader()]
        widths = document_lengths(data.feed.data.splits("train")[0]) - 1
        # No two pieces of over half a row can share one.
        least_rows = max(-(-widths.sum() // seq_len), (widths // seq_len + (widths % seq_len > seq_len / 2)).sum())
        filled, possible = (sum(targets) / rows / seq_len for rows in (len(targets), least_rows))
        print(f"  at {seq_len}: {filled:.2%}; {possible:.2%}; {sum(targets) / widths.sum():.3%}")
    print("\nPlanning packed documents at 2,048 (peak private MB, seconds)")
    for count in (500_000, 5_000_000):
        rows = partial(map, lambda i: {"text": "a " * (i * 7919 % 61)}, range(count))
        path = corpora.rows(f"short-{count}.jsonl", rows)
        megabytes, seconds = fresh(packing_cost, path, corpora.folder / "cold-cache")
        print(f"  {count:,} documents: {megabytes:.0f}, {seconds:.2f}")
