"""Limits on memory, descriptors and disk reads. Times belong to the benchmarks."""

import argparse
import gc
import gzip
import itertools
import json
import os
import resource
import sys
import weakref
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_datamodule import LMDataModule, Shards, Text
from lm_datamodule.base.storage import stat
from lm_datamodule.reading.arrow_records import parquet_tables
from lm_datamodule.reading.columns import Columns
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.picker import Picker, RecordRules
from lm_datamodule.reading.read_stats import ReadStats
from tests.support import PROSE, byte_tokenizer, counting, llmc, module, rows, write
from tests.training import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def private_megabytes():
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "VmPTE")) / 1000


def _read_a_trillion():
    before, most = private_megabytes(), 0
    data = LMDataModule(Shards("shards", dtype="uint16"), batch_size=32)
    loader = data.train_dataloader()
    for step, _ in enumerate(itertools.islice(loader, 2500)):
        most = max(most, private_megabytes() - before) if step % 50 == 0 else most
    return len(loader), most


def test_a_trillion_tokens_take_little_memory():
    os.mkdir("shards")
    for i in range(500):
        with open(f"shards/{i}.bin", "wb") as file:
            file.truncate(4 * 10**9)
    ((steps, megabytes),) = on_ranks(1, _read_a_trillion)
    assert steps == (99 * 10**10 - 1) // 1024 // 32 and megabytes < 200


def _read_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    return rows(module(Shards("shards"), shuffle=True, seq_len=5).train_dataloader())


def test_20000_shards_need_no_descriptors():
    for i in range(20_000):
        llmc(f"shards/{i}.bin", range(3 * i, 3 * i + 3))
    assert sorted(on_ranks(1, _read_with_few_descriptors)[0]) == [list(range(i, i + 5)) for i in range(0, 59_995, 5)]


def test_a_random_row_does_not_pull_in_read_ahead():
    paths = [write(f"{i}.bin", np.ones(2_500_000, "<u2").tobytes()) for i in range(20)]
    data = module(Shards(paths, dtype="uint16"), shuffle=True, seq_len=2048, stride=30_001, batch_size=8)
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    delivered = sum(2 * batch["input_ids"].numel() for batch in data.train_dataloader())
    if not (read := psutil.Process().io_counters().read_bytes - before):
        pytest.skip("this file system has no disk under it")
    assert read < 2.5 * delivered  # two pages a row


def _first_batch_at_stride_one():
    before = private_megabytes()
    loader = module(counting(60_000), stride=1, seq_len=8192, shuffle=True).train_dataloader()
    next(iter(loader))
    return len(loader), private_megabytes() - before


def test_memory_does_not_grow_with_the_overlap():
    ((count, megabytes),) = on_ranks(1, _first_batch_at_stride_one)
    assert count == 60_000 - 8192 and megabytes < 50  # the windows would take 850


def _peak_of_encoding(path):
    LMDataModule(Text(write("small.txt", PROSE))).prepare_data()
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss / 1e6
    LMDataModule(Text(path)).prepare_data()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000 - before


@pytest.mark.parametrize("name", ["a.txt.gz", "a.json.gz"])
def test_a_stream_that_cannot_be_cut_into_parts_is_encoded_in_bounded_memory(name):
    member = gzip.compress((PROSE if name == "a.txt.gz" else json.dumps({"text": PROSE})).encode())
    write(name, member * (500_000_000 // len(PROSE)))
    assert on_ranks(1, _peak_of_encoding, name)[0] < 400


def _peak_of_reading(column):
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss / 1e6
    tables = parquet_tables(
        stat("a.parquet"), Picker(Columns([column]), RecordRules(), ReadStats()), InputPart(None), by_bytes=False
    )
    size = sum(len(text) for table in tables for text in table.values[0])
    return size, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000 - before


@pytest.mark.parametrize("column", ["text", "nested.0.text"])
def test_a_parquet_dictionary_is_spelt_out_a_little_at_a_time(column):
    texts = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["word " * 100_000])
    nested = pa.ListArray.from_arrays(np.arange(2001), pa.StructArray.from_arrays([texts], ["text"]))
    pq.write_table(pa.table({"text": texts, "nested": nested}), "a.parquet", compression="zstd", store_schema=False)
    ((size, megabytes),) = on_ranks(1, _peak_of_reading, column)
    assert os.path.getsize("a.parquet") < 2000 and size == 10**9 and megabytes < 150


def test_opening_data_does_not_hide_garbage_from_the_collector():
    """Full collections are so rare that a sweep over many modules would fill the memory with their tokenizers."""
    module(Text(write("a.txt", "some text")))  # so that the next one makes too few objects to start a full collection
    data, thresholds = LMDataModule(Text("a.txt"), tokenizer=byte_tokenizer()), gc.get_threshold()
    gc.collect()
    garbage = argparse.Namespace()
    garbage.cycle, alive = garbage, weakref.ref(garbage)
    del garbage
    data.prepare_data()
    gc.collect(1)
    assert alive() is None and gc.get_threshold() == thresholds
