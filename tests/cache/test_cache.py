import json
import os
import resource
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest

from lm_datamodule import QA, DataError, LMDataModule, Mix, Text
from lm_datamodule.base import storage
from lm_datamodule.base.storage import File
from lm_datamodule.cache import memo, store
from lm_datamodule.cli.main import main
from lm_datamodule.encoding import encoder, tokenizer
from lm_datamodule.reading import file_input
from tests.support import PROSE, SMOL, byte_tokenizer, jsonl, module, plain, split_ids, text_of, write
from tests.training import on_ranks, processes


@pytest.fixture
def corpus():
    write("data/a.txt", "aaaa")
    write("data/b.txt", "bbbb")
    return Text("data")


def manifests(cache_dir, kind="text"):
    found = {path: json.loads(path.read_text()) for path in cache_dir.glob("entries/*.json")}
    return {path: manifest for path, manifest in found.items() if manifest["kind"] == kind}


def test_other_windows_and_splits_encode_nothing(corpus, encoded):
    module(corpus)
    module(corpus, seq_len=2, stride=1, val_fraction=0.3, seed=5, isolate_documents=True)
    assert encoded == ["a.txt", "b.txt"]


def test_one_changed_byte_encodes_that_file_alone(corpus, encoded):
    module(corpus)
    before = os.stat("data/b.txt")
    write("data/b.txt", "bxbb")
    os.utime("data/b.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(corpus) == "aaaa|bxbb|" and encoded[2:] == ["b.txt"]


def test_where_ctime_is_the_time_of_creation_an_edit_is_noticed_all_the_same(corpus, monkeypatch):
    monkeypatch.setattr(storage, "HAS_CHANGE_TIME", False)
    monkeypatch.setattr(storage, "_stamp", lambda found: f"1:{found.st_mtime_ns}:{found.st_ino}")
    module(corpus)
    before = os.stat("data/b.txt")
    write("data/b.txt", "bxbb")
    os.utime("data/b.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(corpus) == "aaaa|bxbb|"


@pytest.mark.parametrize("content", ["aaaa", "zzzz"])
def test_another_node_may_have_its_own_copy_of_a_file_if_it_is_the_same(corpus, content):
    def on_another_node(function, items):
        """As a Ray task does, this finds another file at the same path."""
        os.rename("data", "ours")
        write("data/a.txt", content), write("data/b.txt", "bbbb")
        try:
            return list(map(function, items))
        finally:
            shutil.rmtree("data")
            os.rename("ours", "data")

    data = LMDataModule(corpus, tokenizer=byte_tokenizer())
    with data.feed.context.running_on(on_another_node):
        if content == "aaaa":
            data.prepare_data()
        else:
            with pytest.raises(DataError, match="a.txt changed"):
                data.prepare_data()
    assert text_of(corpus) == "aaaa|bbbb|"


def test_clearing_removes_only_what_the_cache_wrote(corpus, cache_dir):
    module(corpus)
    names = ["notes.txt", "a.json", "a.bin", "0" * 32 + ".json", "0" * 32 + ".bin", "b.tmp", "folder.d/c.txt"]
    mine = {Path(write(cache_dir / "entries" / name, '{"kind": "text", "seal": "x"}')) for name in names}
    write(cache_dir / "entries" / ("1" * 32 + memo.DRAFT), "left by a kill")
    main(["cache", "--clear"])
    assert {path for path in (cache_dir / "entries").rglob("*") if path.is_file()} == mine


@pytest.mark.parametrize("source", [Text("data", column="question"), QA("data")])
def test_many_small_files_share_entries_and_a_change_encodes_only_its_entry_again(encoded, cache_dir, source):
    for i in range(1200):
        jsonl(f"data/{i}.jsonl", [{"question": f"q{i}", "answer": "a" * n} for n in range(i % 3)])
    module(source, seq_len=20)
    assert len(manifests(cache_dir, source.backend)) < 100
    jsonl("data/700.jsonl", [{"question": "changed", "answer": "b"}])
    del encoded[:]
    warm = module(source, seq_len=20)
    assert "700.jsonl" in encoded and len(encoded) < 600
    cold = module(source, seq_len=20, cache_dir="other")
    assert plain(warm.train_dataloader()) == plain(cold.train_dataloader())
    assert [warm.trace(step) for step in range(0, 250, 9)] == [cold.trace(step) for step in range(0, 250, 9)]


def test_moved_and_copied_files_are_not_encoded_again(corpus, encoded):
    module(corpus)
    os.rename("data", "moved")
    shutil.copy("moved/a.txt", "moved/c.txt")
    assert text_of(Text("moved")) == "aaaa|bbbb|aaaa|" and len(encoded) == 2


def test_options_that_change_tokens_encode_again(corpus):
    variants = [split_ids(corpus), split_ids(corpus, eos_token="<end>"), split_ids(Text("data", append_eos=False))]
    variants += [split_ids(corpus, tokenizer=name) for name in ("gpt2", SMOL)]
    assert len(set(map(tuple, variants))) == 5


def test_a_file_that_changes_while_it_is_encoded_is_not_cached(corpus, monkeypatch, cache_dir):
    add = encoder.DocumentWriter.add
    monkeypatch.setattr(
        encoder.DocumentWriter, "add", lambda *args, **more: (write("data/a.txt", "new"), add(*args, **more))
    )
    with pytest.raises(DataError, match="a.txt changed while it was in use"):
        module(corpus)
    assert not manifests(cache_dir)


@pytest.mark.parametrize("damage", ["truncated", "overwritten", "missing", "manifest cut", "manifest edited"])
def test_a_damaged_entry_is_rebuilt(corpus, cache_dir, encoded, damage):
    module(corpus)
    manifest = min(manifests(cache_dir))
    data = manifest.with_suffix(".bin")
    time.sleep(0.02)
    {
        "truncated": lambda: data.write_bytes(data.read_bytes()[:-2]),
        "overwritten": lambda: data.write_bytes(b"z" + data.read_bytes()[1:]),
        "missing": data.unlink,
        "manifest cut": lambda: manifest.write_text(manifest.read_text()[:40]),
        "manifest edited": lambda: manifest.write_text(manifest.read_text().replace('"count": 5', '"count": 3')),
    }[damage]()
    assert text_of(corpus) == "aaaa|bbbb|" and len(encoded) == 3


def test_a_copied_cache_is_used_as_it_is(corpus, cache_dir, encoded):
    module(corpus)
    shutil.copytree(cache_dir, "copy", copy_function=shutil.copy)
    assert text_of(corpus, cache_dir="copy") == "aaaa|bbbb|" and len(encoded) == 2


def test_a_warm_start_reads_no_text_loads_no_tokenizer_and_contacts_no_server(monkeypatch):
    path = jsonl("a.jsonl", ({"question": f"q{i}", "answer": "a", "text": f"some text {i}"} for i in range(200)))
    sources = [Text(path), QA(path, pack=True)]
    cold = [plain(LMDataModule(source, seq_len=8).train_dataloader()) for source in sources]
    for owner, name in [
        (File, "open"),
        (tokenizer, "load_engine"),
        (tokenizer, "TokenizerSpec"),
        (socket.socket, "connect"),
    ]:
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    assert [plain(LMDataModule(source, seq_len=8).train_dataloader()) for source in sources] == cold


def _as_nobody(folder):
    os.chdir(folder)
    if os.geteuid() == 0:  # root may write anywhere
        os.setuid(65534)
    found = len(module(QA("a.jsonl", pack=True), seq_len=12, cache_dir="cache").train_dataloader())
    with pytest.raises(DataError, match="Cannot write to the cache"):
        module(Text("a.jsonl", column="answer"), cache_dir="cache")
    return found


def _read_only(folder):
    module(QA(f"{folder}/a.jsonl"), seq_len=8, cache_dir=f"{folder}/cache")  # also imports all that is needed
    for path in [Path(folder), *Path(folder).rglob("*")]:
        path.chmod(0o555)
    return _as_nobody(folder)


def test_a_warm_cache_works_read_only_even_for_a_new_seq_len():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        jsonl(f"{folder}/a.jsonl", [{"question": "q", "answer": "a"}] * 8)
        assert on_ranks(1, _read_only, folder) == [2]


def _on_a_full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(DataError, match="Cannot write to the cache"):
        module(Text("data"))


def _killed_while_writing(folder, cache):
    os.chdir(folder)
    add = encoder.DocumentWriter.add

    def add_then_die(out, tokens, *args, **more):
        add(out, tokens, *args, **more)
        if len(tokens) > 1000:
            os.kill(os.getpid(), signal.SIGKILL)

    encoder.DocumentWriter.add = add_then_die
    module(Text("data"), cache_dir=cache)


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_leaves_nothing_that_looks_whole_and_keeps_what_was_finished(corpus, cache_dir, encoded, fault):
    write("data/c.txt", PROSE)
    if fault == "kill":
        process = processes().Process(target=_killed_while_writing, args=(os.getcwd(), cache_dir))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    else:
        on_ranks(1, _on_a_full_disk)
    assert len(manifests(cache_dir)) == 2
    assert text_of(corpus) == f"aaaa|bbbb|{PROSE}|" and encoded == ["c.txt"]
    assert not list(cache_dir.glob("entries/*.tmp"))


def _race(start):
    written, add = [], encoder.DocumentWriter.__init__
    encoder.DocumentWriter.__init__ = lambda *args, **options: (written.append(1), add(*args, **options))[1]
    time.sleep(max(0, start - time.time()))
    return memo.content_key(text_of(Text("data"))), len(written)


def test_racing_processes_agree_and_encode_each_file_once():
    for i in range(6):
        write(f"data/{i}.txt", PROSE[i:])
    results = on_ranks(3, _race, time.time() + 1)
    assert {digest for digest, _ in results} == {memo.content_key("".join(PROSE[i:] + "|" for i in range(6)))}
    assert sum(count for _, count in results) == 6


def test_a_manifest_says_what_its_entry_holds(corpus, cache_dir):
    module(corpus)
    manifest = min(manifests(cache_dir).values(), key=lambda found: found["inputs"])
    assert manifest["inputs"] == [os.path.abspath("data/a.txt")] and manifest["append_eos"] is True
    assert manifest["arrays"]["tokens"] == {"dtype": "<u2", "count": 5, "offset": 0}


def test_a_new_layout_or_part_size_is_rebuilt_and_not_misread(corpus, encoded, monkeypatch):
    module(corpus)
    monkeypatch.setattr(store, "LAYOUT", store.LAYOUT + 1)
    module(corpus)
    monkeypatch.setattr(file_input, "PART_BYTES", 2)
    assert text_of(corpus) == "aaaa|bbbb|" and len(encoded) == 8


def test_the_sources_of_a_job_load_their_tokenizer_once(monkeypatch):
    loads, load = [], tokenizer.load_engine
    monkeypatch.setattr(tokenizer, "load_engine", lambda spec: loads.append(spec) or load(spec))
    pairs = jsonl("a.jsonl", ({"question": f"{i}?", "answer": "Yes."} for i in range(20)))
    data = module(Mix({"text": Text(write("a.txt", PROSE[:2000])), "qa": QA(pairs)}), tokenizer=SMOL, seq_len=16)
    assert data.decode(next(iter(data.train_dataloader()))["input_ids"][0].tolist()) and len(loads) == 1
