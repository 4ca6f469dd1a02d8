"""What a transform adds to the time to a first batch, beside `datasets.map`."""

import os
import re
import shutil
from functools import partial

import datasets

from benchmarks.encoding import first_batch
from benchmarks.measure import compare, fresh, timed
from lm_datamodule import Text

ADDRESS = re.compile(r"[\w.+-]+@[\w-]+(\.[\w-]+)+")


def same(record):
    return record


def masked(record):
    return {"text": ADDRESS.sub("<email>", record["text"])}


def with_map(path, function, folder):
    shutil.rmtree(folder, ignore_errors=True)
    found = []

    def load_and_map():
        loaded = datasets.Dataset.from_json(str(path), cache_dir=str(folder / "datasets"))
        found.append(loaded.map(function, num_proc=os.cpu_count()))

    return timed(load_and_map) + first_batch(Text(dataset=found[0]), folder / "ours", True)


def run(corpora, runs):
    path, cache = corpora.prose(), corpora.folder / "transforms"

    def ours(is_cold, **options):
        return partial(fresh, first_batch, Text(path, **options), cache, is_cold)

    for function in (same, masked):
        contenders = {
            "no transform": ours(True),
            "transform": ours(True, transform=function),
            "transform, warm": ours(False, transform=function),
            "with a version": ours(True, transform=function, transform_version="1"),
            "with a version, warm": ours(False, transform=function, transform_version="1"),
            "datasets.map on all cores, then us": partial(fresh, with_map, path, function, cache),
        }
        compare(
            f"{path.stat().st_size / 1e6:.0f} MB of JSONL to a first batch, through {function.__name__}",
            "s",
            contenders,
            runs,
        )
