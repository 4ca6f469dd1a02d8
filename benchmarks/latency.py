"""Waits and memory, at one size and at ten times it. Nothing should grow faster than its job."""

import shutil
import subprocess
import sys
from functools import partial

from benchmarks.corpora import TOKENS
from benchmarks.measure import fresh, peak_megabytes, report, timed
from lm_datamodule import LMDataModule, Shards, Text


def waits(source):
    def start(state=None):
        data = LMDataModule(source, batch_size=32)
        if state:
            data.load_state_dict(state)
        next(iter(data.train_dataloader()))
        return data

    megabytes, seconds = peak_megabytes(start)
    found = {"first batch (ms)": 1000 * seconds, "private memory by then (MB)": megabytes}
    data = start()
    loader = data.train_dataloader()
    for _ in zip(range(len(loader) // 2), loader):
        pass
    found["resume mid-epoch (ms)"] = 1000 * timed(start, data.state_dict())
    found["its growth over half an epoch (MB)"] = peak_megabytes(lambda: sum(1 for _ in loader))[0]
    found["pause between epochs (ms)"] = 1000 * timed(lambda: next(iter(loader)))
    return found


def command(*words):
    return timed(
        partial(subprocess.run, [sys.executable, "-m", "lm_datamodule", *words], check=True, capture_output=True)
    )


def run(corpora, runs):
    def tenfold(folder):
        folder.mkdir()
        for number in range(10):  # a first line of its own makes each copy another file to the cache
            (folder / f"{number}.jsonl").write_bytes(b'{"text": "%d"}\n' % number + corpora.prose().read_bytes())

    sizes = {
        "usual": (corpora.prose(), corpora.shards(8)),
        "ten times": (corpora.made("prose-10", tenfold), corpora.shards(80, 10 * TOKENS)),
    }
    for size, (prose, shards) in sizes.items():
        LMDataModule(Text(prose)).prepare_data()
        for name, source in {"Text, warm cache": Text(prose), "Shards": Shards(shards, dtype="uint16")}.items():
            found = [fresh(waits, source) for _ in range(runs)]
            report(f"{name}, {size}", "as marked", {key: [one[key] for one in found] for key in found[0]}, ratios=False)
        data, out = ["data=text", f"data.source.path={prose}"], corpora.folder / "exported"
        commands = {
            "--help": ["--help"],
            "cache": ["cache"],
            "prepare": ["prepare", *data],
            "inspect": ["inspect", *data],
            "trace": ["trace", "--step", "1000000", *data],
            "export": ["export", "--out", str(out), "--overwrite", *data],
            "train, no steps": ["train", *data, "trainer.max_steps=0", "trainer.limit_val_batches=0", "model.width=8"],
        }
        report(
            f"Commands, warm cache, {size}",
            "seconds",
            {name: [command(*words) for _ in range(3)] for name, words in commands.items()},
            ratios=False,
        )
        shutil.rmtree(out)
