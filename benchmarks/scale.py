"""A trillion tokens, a cold disk, and preparing large inputs. Linux only."""

import itertools
import os
import shutil
import time

import psutil

from benchmarks.corpora import TOKENS
from benchmarks.measure import fresh, peak_megabytes, report, timed
from lm_datamodule import LMDataModule, Shards, Text


def trillion(folder):
    def start():
        return iter(LMDataModule(Shards(folder, dtype="uint16"), batch_size=32).train_dataloader())

    megabytes, seconds = peak_megabytes(lambda: next(start()))
    batches = start()
    later = [peak_megabytes(lambda: sum(1 for _ in itertools.islice(batches, 4000)))[0] for _ in range(3)]
    return {
        "first batch (s)": seconds,
        "private memory then (MB)": megabytes,
        "growth over steps 8,000 to 12,000 (MB)": later[-1],
    }


def cold_disk(folder, step_seconds=0.01, steps=400):
    batches = iter(LMDataModule(Shards(folder, dtype="uint16"), batch_size=32).train_dataloader())
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, waited = psutil.Process().io_counters().read_bytes, 0.0
    for _ in range(steps):
        waited += timed(next, batches)
        time.sleep(step_seconds)
    read = psutil.Process().io_counters().read_bytes - before
    return {
        "bytes read per byte delivered": read / (steps * 32 * 1024 * 2),
        "wait per 10 ms step (ms)": 1000 * waited / steps,
    }


def prepare(path, cache):
    shutil.rmtree(cache, ignore_errors=True)
    megabytes, seconds = peak_megabytes(LMDataModule(Text(path), cache_dir=cache).prepare_data)
    warm = timed(LMDataModule(Text(path), cache_dir=cache).prepare_data)
    return {"seconds": seconds, "peak private memory (MB)": megabytes, "seconds with a warm cache": warm}


def run(corpora, runs):
    def show(title, runs, function, *arguments):
        found = [fresh(function, *arguments) for _ in range(runs)]
        report(title, "as marked", {key: [one[key] for one in found] for key in found[0]}, ratios=False)

    def sparse(folder):
        folder.mkdir()
        for number in range(500):
            with open(folder / f"{number}.bin", "wb") as file:
                file.truncate(4 * 10**9)

    def repeated(content, size):
        def make(path):
            with open(path, "wb") as file:
                file.writelines(itertools.repeat(content(), -(-size // len(content()))))

        return make

    def small_files(count):
        def make(folder):
            folder.mkdir()
            text = "".join(corpora.documents())
            for number in range(count):
                (folder / f"doc_{number}.txt").write_text(text[number * 1800 : (number + 1) * 1800], "utf-8")

        return make

    show("10^12 tokens in 500 sparse shards", runs, trillion, corpora.made("trillion", sparse))
    show("Cold page cache, 32 x 1024 from 2 GB", runs, cold_disk, corpora.shards(80, 10 * TOKENS))
    contents = {"txt": lambda: "".join(corpora.documents()).encode(), "jsonl": corpora.prose().read_bytes}
    inputs = {
        f"{size / 1e9} GB.{kind}": repeated(content, size)
        for kind, content in contents.items()
        for size in (2 * 10**8, 2 * 10**9)
    }
    inputs |= {f"{count} files": small_files(count) for count in (5000, 50_000)}
    for name, make in inputs.items():
        show(f"Preparing {name}", 1, prepare, corpora.made(name, make), corpora.folder / "cold-cache")
