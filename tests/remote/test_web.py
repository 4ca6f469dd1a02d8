"""Against a web server on loopback."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lm_datamodule import QA, DataError, Shards, Text
from lm_datamodule.base.background import is_exiting
from lm_datamodule.base.retries import may_pass
from lm_datamodule.cache.store import Cache
from tests.servers import SECRET
from tests.support import PROSE, firsts, jsonl, llmc, module, split_ids, text_of, write
from tests.training import fit


def test_http_with_a_signed_url(web):
    jsonl("a.jsonl", [{"text": "hello"}])
    data = module(Text(f"http://me:{SECRET}@{web.host}/a.jsonl?signature={SECRET}"))
    assert data.trace(0)[0].text == "hello" and data.trace(0)[0].places[0].file == f"http://{web.host}/a.jsonl"
    llmc("a.bin", range(9))
    assert firsts(module(Shards(f"http://{web.host}/a.bin?signature={SECRET}")).train_dataloader()) == [0, 4]
    fit(data, save="a.ckpt", max_steps=1)
    assert SECRET not in str(torch.load("a.ckpt")) + "".join(path.read_text() for path in Cache().root.rglob("*.json"))


def test_urls_that_differ_in_their_query_and_changes_that_leave_no_stamp(web):
    web.has_stamps = web.has_ranges = False
    for first in (0, 500):
        urls = [
            f"http://{web.host}/get.bin?name={llmc(f'{i}.bin', range(first + 4 * i, first + 4 * i + 4))}"
            for i in range(4)
        ]
        assert firsts(module(Shards(urls[:3], val_path=urls[3])).train_dataloader()) == [first, first + 4]


@pytest.fixture
def folder():
    for name in ("a.txt", "sub/b.txt", "sub/deep/c d.txt", "bare/e.txt", ".hidden", "../outside.txt"):
        write(f"docs/{name}", os.path.basename(name)[0] * 2)


@pytest.mark.parametrize(
    ("path", "text"),
    [("docs/", "aa|ee|bb|cc|"), ("docs/*.txt", "aa|"), ("docs/*/*.txt", "bb|"), ("docs/su[a-z]/**", "bb|cc|")],
)
def test_a_folder_gives_its_files_and_no_index_page(web, folder, path, text):
    assert text_of(Text(f"{web.url}/{path}"), seq_len=2) == text


def test_a_subfolder_that_fails_to_list_is_waited_for_or_is_an_error(web, folder, caplog):
    web.faults["/docs/sub/"] = ["reset", "reset", "reset", 503]
    assert text_of(Text(f"{web.url}/docs/")) == "aa|ee|bb|cc|"
    assert len(caplog.records) == 1 and "docs/sub/ cannot be read" in caplog.text and "Trying again" in caplog.text
    web.faults["/docs/sub/"] = [403]
    with pytest.raises(DataError, match="docs/sub/ cannot be read.*403"):
        module(Text(f"{web.url}/docs/"))


def caused(error, cause):
    error.__cause__ = cause
    return error


def with_(error, **attributes):
    vars(error).update(attributes)
    return error


def test_only_a_network_fault_or_a_busy_server_is_tried_again(web, monkeypatch):
    reply = type("Reply", (), {"status_code": 502})
    passing = [ConnectionResetError(), TimeoutError(), with_(Exception(), code=503), with_(Exception(), status=429)]
    passing += [caused(FileNotFoundError(), with_(OSError(), response=reply))]
    passing += [caused(OSError(), with_(Exception(), response={"ResponseMetadata": {"HTTPStatusCode": 500}}))]
    lasting = [KeyError("size"), AttributeError(), OSError("Forbidden: b/o"), with_(Exception(), code=401)]
    assert all(map(may_pass, passing)) and not any(map(may_pass, lasting))
    monkeypatch.setattr(is_exiting, "wait", lambda _: pytest.fail("it waited"))
    web.faults["/a.txt"] = [None, 403]
    with pytest.raises(DataError, match="403"):
        module(Text(f"{web.url}/{write('a.txt', 'some text')}"))


def test_a_server_that_compresses_its_replies(web):
    web.gzips, source = True, Shards(f"{web.url}/{llmc('a.bin', range(60_000))}")
    assert split_ids(source) == list(range(60_000))


def test_a_server_with_no_ranges_sends_a_shard_once(web, monkeypatch):
    monkeypatch.setattr("lm_datamodule.base.storage._DOWNLOAD_BYTES", 10_000)
    web.has_ranges = False
    data = module(Shards(f"{web.url}/{llmc('a.bin', range(60_001))}"), seq_len=100, val_fraction=0.1)
    assert sorted(firsts(data.val_dataloader()) + firsts(data.train_dataloader()))[::100] == list(
        range(0, 60_000, 10_000)
    )
    assert web.sent == os.path.getsize("a.bin")


def test_parquet_columns_are_downloaded_once_after_the_file_is_hashed(web):
    rng = np.random.default_rng(0)
    columns = {name: [rng.bytes(200).hex() for _ in range(9000)] for name in ("question", "unused", "answer")}
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=3000)
    assert module(QA(f"{web.url}/a.parquet"), seq_len=1024).summary().splits[0].rows == 9000
    assert web.sent < 1.7 * os.path.getsize("a.parquet")


def test_an_object_that_is_replaced_while_it_is_hashed_leaves_no_note(web):
    source = Text(f"{web.url}/{write('a.txt', PROSE[:99])}")
    web.faults["/a.txt"] = [None, lambda: write("a.txt", "x" * 99) and None]
    with pytest.raises(DataError, match="a.txt changed while it was in use"):
        module(source)
    module(Text("a.txt"))
    write("a.txt", PROSE[:99])
    assert text_of(source) == PROSE[:99] + "|"
