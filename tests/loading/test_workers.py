import multiprocessing
import shutil
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from lm_datamodule import QA, LMDataModule, Mix, Shards, Text
from lm_datamodule.loading import workers
from tests.support import PROSE, byte_tokenizer, counting, jsonl, module, plain, write
from tests.training import Recorder, fit, on_ranks


def _epochs(count, method=None):
    multiprocessing.set_start_method(method, force=True)
    sources = {"text": Text("a.txt"), "qa": QA("a.jsonl", pack=True), "ids": counting(200)}
    options = {"tokenizer": byte_tokenizer(), "seq_len": 16, "batch_size": 3, "val_fraction": 0.1}
    data = LMDataModule(Mix(sources), num_workers=count, **options)
    loader = data.train_dataloader()
    found = [plain([next(iter(loader))]), plain(loader), plain(loader), plain(data.predict_dataloader())]
    data.teardown()
    return found, len(multiprocessing.active_children())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_batches_and_leave_no_process(method):
    write("a.txt", PROSE[:9000])
    jsonl("a.jsonl", ({"question": f"q{i}", "answer": "a"} for i in range(150)))
    assert on_ranks(1, _epochs, 2, method) == [_epochs(0)]


class Watcher(Recorder):
    def on_train_batch_end(self, *_):
        self.workers = getattr(self, "workers", set()) | {child.pid for child in multiprocessing.active_children()}
        if self.current_epoch == 2 and self.fails:
            raise OSError("a node failed")


@pytest.mark.parametrize("fails", [False, True])
def test_under_a_trainer_workers_last_through_epochs_and_end_with_it(fails):
    model, data = Watcher(), LMDataModule(counting(101), seq_len=4, num_workers=2, val_fraction=0.2)
    model.fails = fails
    try:
        fit(data, model=model, max_epochs=3)
    except OSError:
        assert fails
    assert len(model.workers) == 4 and not any(map(psutil.pid_exists, model.workers))


def test_a_dropped_loader_takes_its_workers_along():
    data = LMDataModule(counting(101), seq_len=4, num_workers=1)
    next(iter(data.train_dataloader()))
    assert not multiprocessing.active_children()


def test_loading_draws_nothing_from_the_global_generator():
    before = torch.get_rng_state()
    list(LMDataModule(counting(101), seq_len=4, num_workers=1).train_dataloader())
    assert torch.get_rng_state().equal(before)


def test_loops_on_one_corpus_interleave_while_it_is_remapped_and_leave_no_thread(monkeypatch):
    def data():
        return LMDataModule(
            Shards([counting(900, first).path for first in range(0, 9000, 900)]), seq_len=4, val_fraction=0.5
        )

    expected, before = [plain(data().train_dataloader()), plain(data().val_dataloader())], set(threading.enumerate())
    monkeypatch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 64)
    monkeypatch.setattr("lm_datamodule.loading.loader._LARGE_BATCH_TOKENS", 1)
    monkeypatch.setattr("lm_datamodule.corpus.mapped_files._MAX_MAPS", 1)
    made = data()
    found = list(zip(made.train_dataloader(), made.val_dataloader()))
    assert [plain(batches) for batches in zip(*found)] == [batches[: len(found)] for batches in expected]
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_block_stays_whole_while_its_worker_runs_as_far_ahead_as_it_may(monkeypatch):
    expected = plain(module(counting(401)).train_dataloader())
    monkeypatch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 32)
    written, write_block = multiprocessing.Semaphore(0), workers._Worker.__getitem__
    monkeypatch.setattr(workers._Worker, "__getitem__", lambda *args: (write_block(*args), written.release())[0])
    found = []
    for batch in module(counting(401), num_workers=1).train_dataloader():
        found += plain([batch])
        if len(found) in (2, 22):  # the first batch of a block
            while written.acquire(timeout=0.5):
                pass
    assert found == expected


@pytest.mark.parametrize("fault", ["little is free", "it is refused"])
def test_workers_do_without_shared_memory(fault, monkeypatch):
    def refuse(_):
        raise RuntimeError("unable to allocate shared memory") if fault == "it is refused" else AssertionError

    monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)
    if fault == "little is free":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    source = QA(jsonl("a.jsonl", ({"question": f"q{i}", "answer": "a"} for i in range(150))), pack=True)
    alone, helped = (plain(module(source, seq_len=16, num_workers=count).train_dataloader()) for count in (0, 2))
    assert helped == alone
