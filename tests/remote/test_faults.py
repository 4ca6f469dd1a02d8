"""Faults that pass are waited out, and nothing waits in silence or for ever. All servers are on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import datasets
import numpy as np
import pytest

from lm_datamodule import DataError, Text
from lm_datamodule.base import forked
from lm_datamodule.cache.bounded import BoundedCache
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding import chunks
from tests.remote.test_streams import from_hub, hub, publish  # noqa: F401
from tests.servers import SECRET
from tests.sources.test_stream import corpus, numbers, streamed, take
from tests.support import jsonl, module, plain, text_of, write


def test_a_reply_that_is_cut_short_is_asked_for_again(web, caplog):
    expected, data = plain(take(streamed(corpus()), 300)), streamed(f"{web.url}/data/")
    web.faults["/data/7.jsonl"] = ["cut", "cut"]
    assert plain(take(data, 300)) == expected and "7.jsonl cannot be read" in caplog.text


@pytest.mark.parametrize(("status", "passes"), [(503, True), (403, False)])
def test_a_busy_credential_service_is_waited_for(s3, web, status, passes):
    s3.upload(write("a.txt", "some text"))
    keys = {"AccessKeyId": "dummy", "SecretAccessKey": SECRET, "Token": "dummy", "Expiration": "2099-01-01T00:00:00Z"}
    web.faults[f"/{write('credentials', json.dumps(keys))}"] = [status] * (7 if passes else 99)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{web.url}/credentials", "AWS_EC2_METADATA_DISABLED": "true"}
    environment |= dict.fromkeys(["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"], os.devnull)
    options = {"endpoint_url": s3.options["endpoint_url"], "client_kwargs": s3.options["client_kwargs"]}
    script = "import botocore.utils; botocore.utils.ContainerMetadataFetcher.SLEEP_TIME = 0\n"
    script += f"from lm_datamodule.base.storage import stat; print(stat({s3.url('a.txt')!r}, {options!r}).size)"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60)
    assert (done.stdout, "Trying again" in done.stderr) == ("9\n" * passes, passes), done.stderr


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=1'}, {"Retry-After": "1"}])
def test_the_first_request_to_the_hub_waits_for_as_long_as_a_429_asks(hub, header, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setattr("lm_datamodule.base.retries._LISTING_SECONDS", 0.05)
    publish(hub, None, train=(0, 200))
    hub.faults["/api/datasets/owner/name"] = [(429, header)]
    assert sorted(numbers(take(from_hub(hub), 50))) == list(range(200))
    assert "in 1 seconds, as the server asks" in caplog.text


def test_a_short_outage_of_the_hub_is_waited_out(hub):  # noqa: F811
    publish(hub, None, train=(0, 200))
    hub.faults[f"/datasets/owner/name/resolve/{hub.head}/train.jsonl"] = faults = ["reset", "cut", 503]
    assert sorted(numbers(take(from_hub(hub), 50))) == list(range(200)) and not faults


@pytest.mark.parametrize("path", ["/api/datasets/owner/name", "/datasets/owner/name/resolve/{}/README.md"])
def test_a_gated_data_set_says_to_log_in(hub, path):  # noqa: F811
    publish(hub, "A card.", train=(0, 200))
    hub.faults[path.format(hub.head)] = [(401, {"X-Error-Code": "GatedRepo"})] * 9
    with pytest.raises(DataError, match="accept its terms on the Hub, and log in"):
        from_hub(hub)


def test_so_does_one_that_datasets_loads(monkeypatch):
    def load(*_, **__):
        raise datasets.exceptions.DatasetNotFoundError("Dataset 'owner/name' is a gated dataset on the Hub.")

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr("lm_datamodule.sources.text.announce_data_set", lambda *_: None)
    with pytest.raises(DataError, match="accept its terms on the Hub, and log in"):
        module(Text(dataset="owner/name"))


@pytest.mark.parametrize(
    "source", ["Text(URLS)", "Text(URLS, stream=True)", "Shards(URLS, dtype='uint8', format='binary')"]
)
def test_ctrl_c_ends_the_process_during_an_outage(web, source):
    paths = [jsonl(f"{number}.jsonl", [{"text": f"{number}"}]) for number in range(4)]
    web.faults = {f"/{path}": [None] + [503] * 9999 for path in paths[1:]}
    script = "import lm_datamodule.feed as f; from lm_datamodule import Shards, Text\n"
    script += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
    script += f"URLS = {[f'{web.url}/{path}' for path in paths]}\nf.Feed({source}).data"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Trying again for up to 300 seconds" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def test_a_wait_for_a_lock_is_logged(monkeypatch, caplog):
    monkeypatch.setattr("lm_datamodule.cache.store._SILENT_SECONDS", 0.01)
    held = threading.Event()

    def hold():
        with Cache().lock("key"):
            held.set()
            while not caplog.text:
                time.sleep(0.01)

    threading.Thread(target=hold, daemon=True).start()
    held.wait()
    assert Cache().build("key", lambda _: {}).manifest["bytes"] == 0
    assert "Waiting for another process" in caplog.text and "key.lock" in caplog.text


def test_a_rendering_process_that_is_killed_gives_an_error_with_the_likely_cause(monkeypatch):
    monkeypatch.setattr(forked, "spare_processes", lambda: 2)
    with (
        pytest.raises(DataError, match="was killed, most likely for lack of memory"),
        forked.forked_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(9)) as results,
    ):
        list(results)


def test_a_server_with_no_ranges_leaves_no_temporary_file(web, monkeypatch):
    monkeypatch.setattr("lm_datamodule.reading.file_input.CHUNK_BYTES", 1000)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda *_, **__: pytest.fail("a temporary file"))
    web.has_ranges, expected = False, plain(take(streamed(corpus()), 300))
    assert plain(take(streamed(f"{web.url}/data/", cache_limit=60_000), 300)) == expected


def test_downloads_that_wait_to_be_encoded_stay_under_cache_limit(web, cache_dir, monkeypatch):
    sizes, encode = [], chunks._run_encoder

    def measure(*arguments):
        sizes.append(sum(path.stat().st_size for path in cache_dir.rglob("downloads/*/*")))
        encode(*arguments)

    monkeypatch.setattr(chunks, "_run_encoder", measure)
    corpus()
    assert text_of(Text(f"{web.url}/data/"), cache_limit=10_000) == text_of(Text("data"))
    assert 5000 < max(sizes) <= 10_000


def test_the_index_of_a_piece_counts_against_cache_limit_while_it_waits_in_temporary_files(monkeypatch):
    monkeypatch.setattr("lm_datamodule.cache.entry._SPOOLED_BYTES", 1000)

    def write_entry(writer):
        writer.append(tokens=np.zeros(9, np.uint8), index=np.zeros(60_000, np.uint8))
        pytest.fail("the limit was passed")

    with pytest.raises(ValueError, match="cache_limit leaves 50,000 bytes"):
        BoundedCache(Cache(), 50_000).build("key", write_entry)
