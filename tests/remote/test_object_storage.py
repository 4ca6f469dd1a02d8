"""Against moto's S3 server on loopback."""

import functools
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

from lm_datamodule import QA, Chars, ConfigError, DataError, LMDataModule, Mix, ResumeError, Shards, Text
from lm_datamodule.base.storage import stat
from lm_datamodule.cache.memo import read_json, write_json
from lm_datamodule.cache.store import Cache
from lm_datamodule.cli.main import main
from tests.servers import SECRET
from tests.support import counting, firsts, free_port, jsonl, llmc, megatron, module, plain, text_of, write
from tests.training import Recorder, fit, on_ranks

SHARDS, SHARD_TOKENS = 20, 3000
SHARD_BYTES = 1024 + 4 * SHARD_TOKENS


@pytest.fixture
def shards(s3):
    """Makes a module over the same shards, remote or local."""
    s3.upload(*(llmc(f"shards/{i}.bin", range(i * SHARD_TOKENS, (i + 1) * SHARD_TOKENS), "<u4") for i in range(SHARDS)))
    return functools.partial(_sharded, s3.url("shards"), s3.options)


def _sharded(url, storage_options, remote=True, group=2, **options):
    source = Shards(url if remote else "shards", storage_options=storage_options, shuffle_shards=group)
    return LMDataModule(source, **{"seq_len": 63, "batch_size": 4, "cache_limit": 4 * SHARD_BYTES} | options)


def test_every_kind_of_source_reads_urls(s3, encoded):
    s3.upload(
        write("docs/a_10.txt", "bb"),
        write("docs/a_9.txt", "aa"),
        write("docs/.hidden", "x"),
        write("ids.txt", "1\n2\n3"),
    )
    s3.upload(jsonl("qa.jsonl", [{"question": "q", "answer": "a"}]), megatron("m", [[[1, 2]], [[3, 4, 5]]]), "m.idx")
    options = {"storage_options": s3.options}
    for path in ("docs", "docs/", "docs/a_*.txt"):
        assert text_of(Text(s3.url(path), **options)) == "aa|bb|"
    assert encoded == ["a_9.txt", "a_10.txt"]
    assert text_of(Chars(s3.url("docs"), **options)) == "aabb" and text_of(QA(s3.url("qa.jsonl"), **options)) == "q\na|"
    assert text_of(Shards(s3.url("ids.txt"), **options)) == "\1\2\3"
    (batch,) = module(Shards(s3.url("m.bin"), **options), isolate_documents=True).train_dataloader()
    assert batch["document_ids"].tolist() == [[0, 0, 1, 1]]
    s3.upload(write("docs/a_9.txt", "cc"))
    assert text_of(Text(s3.url("docs"), **options)) == "cc|bb|"


class Watcher(Recorder):
    most = 0

    def on_train_batch_end(self, *_):
        self.most = max(self.most, Cache().copied_bytes())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_corpus_five_times_the_limit_streams_and_resumes_mid_epoch(s3, shards, workers):
    local = fit(shards(remote=False), max_epochs=1)
    first = fit(shards(num_workers=workers), save="a.ckpt", model=Watcher(), max_steps=100, limit_val_batches=0)
    second = fit(shards(num_workers=workers), "a.ckpt", model=Watcher(), max_epochs=1)
    assert first.inputs + second.inputs == local.inputs and second.evaluated[-3:] == local.evaluated[-3:]
    assert 0 < max(first.most, second.most) <= 4 * SHARD_BYTES
    assert (
        len(s3.downloads(SHARD_BYTES)) == SHARDS and s3.downloads(SHARD_BYTES).total() <= SHARDS + 4
    )  # the next epoch's first are fetched ahead
    assert fit(shards(remote=False), "a.ckpt", max_epochs=1).inputs == second.inputs
    assert SECRET.encode() not in b"".join(p.read_bytes() for p in [Path("a.ckpt"), *Cache().root.rglob("*.json")])


def test_remote_shards_pack_their_documents_as_local_ones_do(s3):
    documents = [[1000 * number + at for at in range(2 + number * 7 % 40)] for number in range(60)]
    for shard in range(6):
        s3.upload(megatron(f"packed/{shard}", [[ids] for ids in documents[shard::6]]), f"packed/{shard}.idx")

    def batches(path):
        source = Shards(path, pack=True, shuffle_shards=2, storage_options=s3.options)
        return list(module(source, seq_len=16, batch_size=1).train_dataloader())

    remote = batches(s3.url("packed"))
    targets = [target for batch in remote for target in batch["targets"][0].tolist() if target >= 0]
    assert sorted(targets) == [token for ids in documents for token in ids[1:]]
    assert plain(remote) == plain(batches("packed"))


def test_training_starts_after_the_first_group(s3, shards):
    next(iter(shards().train_dataloader()))
    assert 1 <= s3.downloads(SHARD_BYTES).total() <= 2


def test_evaluation_reads_remote_shards_in_few_requests_and_in_the_order_of_local_ones(s3, monkeypatch):
    monkeypatch.setattr("lm_datamodule.sources.shards._EVAL_RUNS", 4)
    monkeypatch.setattr("lm_datamodule.corpus.remote_pages._KEPT_PAGES", 80)
    monkeypatch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 1 << 16)
    s3.upload(*(llmc(f"val/{i}.bin", np.arange(10**6) + i * 10**6, "<u4") for i in range(3)))

    def evaluated(path):
        data = module(counting(999, val_path=path, storage_options=s3.options), seq_len=128, batch_size=8)
        s3.requests.clear()
        batches = list(data.val_dataloader())
        assert all((batch["input_ids"].diff()[batch["targets"][:, 1:] >= 0] == 1).all() for batch in batches)
        return firsts(batches)

    local = evaluated("val")
    assert evaluated(s3.url("val")) == local and len(set(local)) == 23_438 and len(s3.requests) < 100
    assert np.ptp(local[:32]) > 10**6


def _rank_of_a_node(make):
    return fit(make(batch_size=2), max_epochs=1, limit_val_batches=0).inputs


def test_the_ranks_of_a_node_share_its_copies(s3, shards):
    first, second = on_ranks(2, _rank_of_a_node, shards)
    assert [a + b for a, b in zip(first, second)] == fit(shards(remote=False), max_epochs=1).inputs
    assert s3.downloads(SHARD_BYTES).total() <= SHARDS + 4


def test_a_mix_streams_too(s3, shards):
    def mixed(remote):
        source = Mix({"far": shards(remote).source, "near": counting(5000)}, weights={"far": 3, "near": 1})
        return firsts(LMDataModule(source, seq_len=63, cache_limit=4 * SHARD_BYTES).train_dataloader())

    assert mixed(True) == mixed(False) and max(s3.downloads(SHARD_BYTES).values()) == 1


def test_an_order_that_would_thrash_is_refused_with_one_that_works(shards):
    for group in (None, 3):
        with pytest.raises(ConfigError, match="again and again. Set shuffle_shards=2 "):
            shards(group=group).setup("fit")
    with pytest.raises(ConfigError, match=f"With shuffle_shards=1, {2 * SHARD_BYTES} is enough"):
        shards(cache_limit="1KB").setup("fit")
    for options in ({"shuffle": False}, {"cache_limit": None}):
        assert plain(shards(group=None, **options).train_dataloader()) == plain(
            shards(False, None, **options).train_dataloader()
        )


def test_a_server_that_goes_away_and_comes_back(s3, shards):
    batches = iter(shards().train_dataloader())
    found = [next(batches)]
    s3.stop()
    threading.Timer(3, s3.start).start()
    started = time.monotonic()
    assert plain([*found, *batches]) == plain(shards(remote=False).train_dataloader())
    assert time.monotonic() - started > 2  # so it did have to wait


def test_a_changed_object_is_an_error(s3, shards):
    data = shards(shuffle=False)
    data.setup("fit")
    s3.upload(llmc("shards/0.bin", np.zeros(SHARD_TOKENS), "<u4"))
    with pytest.raises(DataError, match="shards/0.bin changed while it was in use"):
        next(iter(data.train_dataloader()))


def test_an_object_with_a_new_etag_does_not_resume(s3):
    def made(path):
        return module(Shards(path, storage_options=s3.options))

    s3.upload(llmc("a.bin", range(20_000)))
    state = made(s3.url("a.bin")).state_dict()
    s3.upload("a.bin")
    made(s3.url("a.bin")).load_state_dict(state)
    s3.upload(llmc("a.bin", [i * (i != 3000) for i in range(20_000)]))
    with pytest.raises(ResumeError, match="a.bin.*ETags.*a copy at another path"):
        made(s3.url("a.bin")).load_state_dict(state)
    made("a.bin").load_state_dict(state)


@pytest.mark.parametrize("damage", ["overwritten", "cut short", "no receipt"])
def test_a_damaged_copy_is_fetched_again(s3, shards, damage):
    running = shards(cache_limit=None, shuffle=False).train_dataloader()
    expected, copy = plain(running), min(Cache().copies.glob("*.shard"))
    for loader in (shards(cache_limit=None, shuffle=False).train_dataloader(), running):
        before = copy.stat()
        with copy.open("r+b") as file:
            file.write(bytes(5000))
            file.truncate(10 if damage == "cut short" else SHARD_BYTES)
        os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
        if damage == "no receipt":
            os.remove(f"{copy}.json")
        assert plain(loader) == expected


def test_a_copy_that_cannot_be_mapped_is_an_error(shards, monkeypatch):
    def fail(path, *_, **__):
        raise DataError(f"{path} can no longer be read: Cannot allocate memory")

    monkeypatch.setattr("lm_datamodule.cache.copies.map_file", fail)
    with pytest.raises(DataError, match="Cannot allocate memory"):
        next(iter(shards().train_dataloader()))


def test_only_our_own_copies_are_evicted_or_cleared(shards):
    mine = Path(write(Cache().copies / ("0" * 32), "x" * 99_999))
    list((data := shards()).train_dataloader())
    for download in data.feed.context.copies._threads.values():  # of the next epoch's first shards
        download.join()
    assert Cache().copied_bytes()
    main(["cache", "--clear"])
    assert mine.exists() and not list(Cache().copies.glob("*.shard*"))


def test_a_short_object_is_an_error(s3, shards):
    def cut_short(request, respond):
        if request.get("HTTP_RANGE") == f"bytes=0-{SHARD_BYTES - 1}":
            respond("206 Partial Content", [("Content-Length", "10"), ("Content-Range", "bytes 0-9/10")])
            return [bytes(10)]

    s3.fault = cut_short
    with pytest.raises(DataError, match="changed while it was in use"):
        next(iter(shards().train_dataloader()))
    assert not list(Cache().copies.glob("*.shard"))


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://key:sec/ret@bucket/a?.bin", "s3://bucket/a?.bin"),
        ("http://me:sec ret@host:80/a.bin?x=it's&y=secret", "http://host:80/a.bin"),
        ("http://host:80/a@b.bin", "http://host:80/a@b.bin"),
        ("abfs://box@me.dfs.core.windows.net/a.bin?sig=x", "abfs://box@me.dfs.core.windows.net/a.bin"),
        ("abfs://box:secret@me.dfs.core.windows.net/a.bin", "abfs://me.dfs.core.windows.net/a.bin"),
        ("hf://datasets/owner/name@main/a.bin", "hf://datasets/owner/name@main/a.bin"),
    ],
)
def test_a_url_is_named_without_its_credentials(url, name):
    assert LMDataModule(Shards(url)).hparams.source["path"] == name


def test_an_error_holds_no_credentials(web, s3, monkeypatch):
    monkeypatch.setenv("LM_DATAMODULE_RETRY_SECONDS", "0.3")
    signed = [
        f"http://me:{SECRET}@{host}/gone.txt?signature={SECRET}" for host in (web.host, f"127.0.0.1:{free_port()}")
    ]
    for source in [*map(Text, signed), Text(s3.url("gone.txt"), storage_options=s3.options)]:
        with pytest.raises(DataError, match="gone.txt cannot be read") as caught:
            module(source)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r'pip install "lm-datamodule\[gcs\]"'):
        module(Text("gs://bucket/a.txt"))
    with pytest.raises(ConfigError, match=r'pip install "lm-datamodule\[ray\]"'):
        LMDataModule(Text("a.txt")).prepare_data(ray_address="auto")


def test_plain_options_and_profiles_read_with_obstore_and_all_others_with_s3fs(s3, monkeypatch):
    def clients(options, cache):
        agents = set()
        s3.fault = lambda request, _: agents.add(request["HTTP_USER_AGENT"].partition("/")[0].lower())
        assert text_of(Text(s3.url("docs/*.txt"), storage_options=options), cache_dir=cache) == "aa|"
        return {"s3fs" if "boto" in agent else "obstore" for agent in agents}

    s3.upload(write("docs/a.txt", "aa"), write("docs/b.md", "b"), write("docs/more/c.txt", "c"))
    profile = write("credentials", f"[mine]\naws_access_key_id = dummy\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.path.abspath(profile))
    assert clients(s3.options, "a") == {"obstore"}
    assert clients({"profile": "mine", "endpoint_url": s3.options["endpoint_url"]}, "b") == {"obstore"}
    assert clients(s3.options | {"config_kwargs": {"read_timeout": 9}}, "c") == {"s3fs"}


def test_a_bucket_that_only_s3fs_can_read_is_left_to_it(s3):
    def refuse_obstore(request, respond):
        if "boto" not in request["HTTP_USER_AGENT"].lower():
            refused.append(request["PATH_INFO"])
            respond("301 Moved Permanently", [("Content-Length", "0")])
            return [b""]

    s3.upload(write("docs/a.txt", "aa"), write("docs/b.txt", "b"))
    refused, s3.fault = [], refuse_obstore
    assert text_of(Text(s3.url("docs"), storage_options=s3.options)) == "aa|b|" and len(refused) == 1


def _reply(status, body=b"", length=None, headers=()):
    def reply(respond):
        respond(status, [("Content-Length", str(length or len(body))), *headers])
        return [body]

    return reply


def _answer_once(s3, method, reply):
    """Return the user agents of all later requests, and a list that is empty once the reply was given."""
    agents, waiting = [], [reply]

    def fault(request, respond):
        agents.append(request["HTTP_USER_AGENT"].lower())
        return waiting.pop()(respond) if waiting and request["REQUEST_METHOD"] == method else None

    s3.fault = fault
    return agents, waiting


@pytest.mark.parametrize(
    ("method", "reply"),
    [
        ("HEAD", _reply("503 Slow Down")),
        ("GET", _reply("503 Slow Down")),
        ("GET", _reply("400 Bad Request", b"<Error><Code>RequestTimeout</Code></Error>")),
        ("GET", _reply("206 Partial Content", b"so", 9, [("Content-Range", "bytes 0-8/9")])),
    ],
)
def test_obstore_tries_again_after_a_fault_that_may_pass(s3, method, reply):
    s3.upload(write("a.txt", "some text"))
    agents, waiting = _answer_once(s3, method, reply)
    assert stat(s3.url("a.txt"), s3.options).read(0, 9) == b"some text"
    assert not waiting and not any("boto" in agent for agent in agents)


def test_a_refusal_is_an_error_at_once_and_does_not_quote_the_reply(s3):
    s3.upload(write("a.txt", "some text"))
    _answer_once(s3, "GET", _reply("400 Bad Request", b"<Code>ExpiredToken</Code><Token-0>dummy-token</Token-0>"))
    with pytest.raises(DataError, match="a.txt cannot be read .*400 ExpiredToken") as caught:
        stat(s3.url("a.txt"), s3.options).read(0, 9)
    assert "dummy-token" not in "".join(traceback.format_exception(caught.value))


def test_keys_that_obstore_cannot_address_and_patterns_that_match_nothing(s3):
    s3.upload(write("docs/a.txt", "aa"))
    s3.client.put_object(Bucket=s3.bucket, Key="odd/a//b.txt", Body=b"bb")
    for path, text in {"{docs,none}/*.txt": "aa|", "odd": "bb|", "odd/a//b.txt": "bb|"}.items():
        assert text_of(Text(s3.url(path), storage_options=s3.options)) == text


def test_a_copy_from_before_the_system_started_is_hashed_before_it_is_used(s3, shards, monkeypatch):
    expected = firsts(shards(cache_limit=None).train_dataloader())
    receipt = next(Cache().copies.glob("*.json"))
    copy = receipt.with_suffix("")
    copy.write_bytes(bytes(SHARD_BYTES))  # as a crash may leave it
    write_json(receipt, read_json(receipt) | {"stamp": stat(str(copy)).stamp, "boot": "an earlier one"})
    assert firsts(shards(cache_limit=None).train_dataloader()) == expected
