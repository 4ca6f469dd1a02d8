"""Files that change under a run, interrupts, threads and forks. A fault here kills or hangs the process."""

import multiprocessing
import os
import shutil
import sys
import threading

import numpy as np
import pytest

from lm_datamodule import QA, DataError, Mix, Shards, Text
from lm_datamodule.base import memory
from lm_datamodule.corpus import mapped_files
from lm_datamodule.corpus.pieces import Pieces
from tests.support import counting, firsts, jsonl, llmc, module, plain, write
from tests.training import on_ranks


def shards(count=3):
    return Shards([llmc(f"{i}.bin", range(4000 * i, 4000 * i + 4000)) for i in range(count)])


def rewrite(path, keep_mtime=False):
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(3000)
        file.write(bytes(100))
    if keep_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "rewritten": rewrite,
    "rewritten, with its mtime kept": lambda path: rewrite(path, keep_mtime=True),
    "replaced": lambda path: os.replace(llmc("new.bin", [7] * 4000), path),
    "truncated": lambda path: os.truncate(path, 1024),
}


def _changed_under_a_run(change, batches_before, workers):
    pytest.MonkeyPatch().setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 100)
    batches = iter(module(shards(), shuffle=True, seq_len=50, num_workers=workers).train_dataloader())
    found = [next(batches) for _ in range(batches_before)]
    CHANGES[change]("1.bin")
    with pytest.raises(DataError, match="1.bin changed while it was in use"):
        found.extend(batches)
    return all((batch["input_ids"] + 1).equal(batch["targets"]) for batch in found)


@pytest.mark.parametrize(("batches_before", "workers"), [(0, 0), (30, 0), (30, 1)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_shard_that_changes_under_a_run_is_an_error_and_never_trains(change, batches_before, workers):
    assert on_ranks(1, _changed_under_a_run, change, batches_before, workers) == [True]


@pytest.mark.parametrize("is_hashed", [True, False])
def test_a_new_stamp_on_the_same_bytes_is_no_change(is_hashed, monkeypatch):
    monkeypatch.setattr("lm_datamodule.sources.context.HASHED_BYTES", 10**9 * is_hashed)
    data = module(shards())
    expected = firsts(data.train_dataloader())
    os.chmod("0.bin", 0o444)
    os.link("1.bin", "backup")
    if is_hashed:
        os.replace(shutil.copy("2.bin", "copy"), "2.bin")
    assert firsts(data.train_dataloader()) == expected


def test_many_files_are_checked_too(monkeypatch):
    monkeypatch.setattr(mapped_files, "_ALWAYS_CHECKED_FILES", 1)
    monkeypatch.setattr(mapped_files, "_CHECKING_SHARE", float("inf"))
    loader = module(shards(), seq_len=50).train_dataloader()
    list(loader)
    rewrite("2.bin")
    with pytest.raises(DataError, match="2.bin changed"):
        list(loader)


def test_a_cached_id_outside_the_vocabulary_names_its_entry(cache_dir):
    module(source := Text(write("a.txt", "some text")))
    (entry,) = cache_dir.glob("entries/*.bin")
    before = entry.stat()
    entry.write_bytes(b"\xff\xff" + entry.read_bytes()[2:])
    os.utime(entry, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=f"a.txt, token 1: id 65535 .* cache --remove {entry.name[:12]}"):
        list(module(source).train_dataloader())


@pytest.mark.parametrize("kind", ["windows", "examples", "mix"])
def test_a_row_that_does_not_exist_reads_nothing(kind):
    pairs = QA(jsonl("a.jsonl", ({"question": f"{i}", "answer": "a"} for i in range(9))), pack=True)
    source = {"windows": counting(99), "examples": pairs, "mix": Mix({"a": counting(99)})}[kind]
    rows = module(source, seq_len=8, val_fraction=0.4).feed.data.rows("train")
    for number in (-1, rows.count, 10**12):
        with pytest.raises(IndexError):
            rows.gather(np.array([0, number]))


def corpus_of(source):
    return module(source).feed.data.splits("train")[0].tokens.corpus


def read(corpus, start, length=4):
    return corpus.read(Pieces(np.array([start]), np.array([length]), np.array([0])), (1, 4))[0].tolist()


@pytest.mark.parametrize("count", [1, 3])
def test_a_range_outside_the_corpus_reads_nothing(count):
    corpus = corpus_of(shards(count))
    for start, length in [(-1, 4), (4000 * count - 3, 4), (10**12, 4), (0, -4)]:
        with pytest.raises(IndexError):
            read(corpus, start, length)


def _interrupted_at_every_line():
    mapped_files._MAX_MAPS = 1
    corpus, interrupts = corpus_of(shards()), 0
    for stop in range(200):
        lines = iter(range(stop))

        def trace(frame, event, _, lines=lines):
            is_ours = frame.f_code.co_filename == mapped_files.__file__ and frame.f_code.co_name != "read"
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace if is_ours else None

        assert [read(corpus, start)[0] for start in (8000, 0, 4000, 8000, 0)] == [8000, 0, 4000, 8000, 0]
        sys.settrace(trace)
        try:
            read(corpus, 3998)
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(None)
    return interrupts


def test_ctrl_c_at_any_line_leaves_no_address_without_its_map():
    assert 20 < on_ranks(1, _interrupted_at_every_line)[0] < 200


class Paused:
    """Stops the first call of a function of `memory` on a thread, until the block ends."""

    def __init__(self, monkeypatch, name, read):
        self.calls, self._inside, self._go = 0, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=lambda: setattr(self, "result", read()), daemon=True)
        function = getattr(memory, name)

        def paused(*arguments, **options):
            self.calls += 1
            if threading.current_thread() is self._thread:
                self._inside.set()
                self._go.wait()
            return function(*arguments, **options)

        monkeypatch.setattr(memory, name, paused)

    def __enter__(self):
        self._thread.start()
        assert self._inside.wait(60)
        return self

    def __exit__(self, *_):
        self._go.set()
        self._thread.join()


def test_two_threads_never_map_at_once(monkeypatch):
    corpus = corpus_of(shards())
    second = threading.Thread(target=read, args=(corpus, 8))
    with Paused(monkeypatch, "map_file", lambda: read(corpus, 0)) as first:
        second.start()
        second.join(0.5)
    second.join()
    assert first.calls == 1 and first.result == [0, 1, 2, 3]


def _unmapped_during_a_copy():
    mapped_files._MAX_MAPS, corpus = 0, corpus_of(shards())
    with Paused(pytest.MonkeyPatch(), "gather", lambda: read(corpus, 0)) as first:
        others = [read(corpus, 4000), read(corpus, 8000)]
    return [first.result[0], *(row[0] for row in others)]


def test_a_copy_keeps_its_maps_while_another_thread_drops_them():
    assert on_ranks(1, _unmapped_during_a_copy) == [[0, 4000, 8000]]


def in_a_fork(function, meanwhile=lambda: None):
    context = multiprocessing.get_context("fork")
    results, go = context.Queue(), context.Event()
    child = context.Process(target=lambda: (go.wait(), results.put(function())))
    child.start()
    try:
        meanwhile()
        go.set()
        found = results.get(timeout=30)
        child.join(30)
        return found
    finally:
        child.kill()
        child.join()


def test_a_fork_while_a_thread_holds_the_lock(monkeypatch):
    corpus = corpus_of(shards())
    with Paused(monkeypatch, "map_file", lambda: read(corpus, 0)):
        assert in_a_fork(lambda: read(corpus, 4000)) == [4000, 4001, 4002, 4003]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", ["train_dataloader", "val_dataloader"])
def test_a_child_and_its_parent_both_go_on_with_a_loop(loader, workers, monkeypatch):
    monkeypatch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 800)
    monkeypatch.setattr("lm_datamodule.loading.loader._LARGE_BATCH_TOKENS", 1)  # so a thread gathers
    source, options = shards(), {"seq_len": 50, "val_fraction": 0.5, "shuffle": True}
    expected, data = plain(getattr(module(source, **options), loader)()), module(source, num_workers=workers, **options)
    batches = iter(getattr(data, loader)())
    found = plain(next(batches) for _ in range(11))
    in_child = in_a_fork(lambda: plain(batches), lambda: found.extend(plain(next(batches) for _ in range(60))))
    assert in_child == expected[11:] and found + plain(batches) == expected
    data.teardown()
