"""Very many rows, files and ranks, and text that has no words."""

import itertools
import shutil
import time
import warnings

from benchmarks.corpora import write_rows
from benchmarks.measure import fresh, peak_megabytes, report, timed
from lm_datamodule import QA, DataError, LMDataModule, Text


def preparing(source, cache):
    def prepare():
        try:
            LMDataModule(source, cache_dir=cache).prepare_data()
        except DataError as error:
            print(f"  Refused: {error}")

    warnings.filterwarnings("ignore", ".*do not fit")
    shutil.rmtree(cache, ignore_errors=True)
    megabytes, seconds = peak_megabytes(prepare)
    return {"peak private memory (MB)": [megabytes], "seconds": [seconds]}


def warm_start(folder):
    return timed(lambda: next(iter(LMDataModule(Text(folder)).train_dataloader())))


def batch_milliseconds(path, ranks, batches=200):
    warnings.filterwarnings("ignore", ".*do not fit")
    data = LMDataModule(QA(path, pack=True), batch_size=8, max_tokens=1e12)
    data.setup("fit", rank=0, world_size=ranks)
    loader = iter(data.train_dataloader())
    next(loader)
    started = time.perf_counter()
    for _ in itertools.islice(loader, batches):
        pass
    return 1000 * (time.perf_counter() - started) / batches


def small_files(corpora, count):
    def make(folder):
        text = "".join(corpora.documents())
        for number in range(count):
            path = folder / f"{number // 1000}" / f"doc_{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text[number * 400 : (number + 1) * 400], "utf-8")

    return corpora.made(f"{count} small files", make)


def sums(corpora, count):
    rows = ({"question": f"What is {i} + {i % 977}?", "answer": f"It is {i + i % 977}."} for i in range(count))
    return corpora.made(f"sums-{count}.jsonl", lambda path: write_rows(path, rows))


def run(corpora, runs):
    cache = corpora.folder / "cold-cache"
    sources = {"10 million packed QA rows": QA(sums(corpora, 10_000_000), pack=True)}
    for name, letter in {"one letter": "a", "spaces": " "}.items():
        path = corpora.made(f"{name}.txt", lambda path, letter=letter: path.write_text(letter * (60 << 20)))
        sources[f"60 MiB of {name}"] = Text(path)
    for name, source in sources.items():
        report(f"Preparing {name}", "as marked", fresh(preparing, source, cache), ratios=False)

    folder = small_files(corpora, 200_000)
    seconds = [fresh(warm_start, folder) for _ in range(1 + min(runs, 3))]
    report("200,000 small files to a first batch", "seconds", {"warm cache": seconds[1:]}, ratios=False)

    path = corpora.many_pairs()
    costs = {f"{ranks:,} rank(s)": [batch_milliseconds(path, ranks) for _ in range(runs)] for ranks in (1, 1024)}
    report("A rank's cost per batch of 8 packed QA rows, with loss_divisor", "ms", costs, ratios=False)
