"""Text that is streamed, or downloaded whole, from servers on loopback."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import ConfigError, DataError, ResumeError, Text
from tests.servers import Hub
from tests.sources.test_stream import SEQ_LEN, corpus, numbers, streamed, take, texts
from tests.support import jsonl, module, plain, text_of, write


def from_s3(s3, source=None, **options):
    return streamed(s3.url("data"), {"storage_options": s3.options, "pack": True} | (source or {}), **options)


@pytest.fixture
def uploaded(s3):
    s3.upload(*Path(corpus()).iterdir())
    return s3


def test_a_run_moves_between_a_bucket_and_local_files(uploaded):
    expected = plain(take(streamed(source={"pack": True}), 120))
    found = plain(take(remote := from_s3(uploaded), 70))
    (local := streamed(source={"pack": True}, cache_dir="other")).load_state_dict(remote.state_dict())
    assert found + plain(take(local, 50)) == expected


def test_an_object_that_changes_is_named_and_the_checkpoint_resumes_once_it_is_back(uploaded, monkeypatch):
    monkeypatch.setattr("lm_datamodule.loading.training._STREAM_TOKENS", 256)
    expected, data = plain(take(streamed(source={"pack": True}, shuffle=False), 300)), from_s3(uploaded, shuffle=False)
    found, state = plain(take(data, 30)), data.state_dict()
    for content in (b"garbage" * 600, b"short"):
        uploaded.client.put_object(Bucket=uploaded.bucket, Key="data/10.jsonl", Body=content)
        with pytest.raises(DataError, match="data/10.jsonl changed while it was in use"):
            take(data, 270)
        with pytest.raises(ResumeError, match="data/10.jsonl"):
            from_s3(uploaded, shuffle=False).load_state_dict(state)
    uploaded.upload("data/10.jsonl")
    (resumed := from_s3(uploaded, shuffle=False)).load_state_dict(state)
    assert found + plain(take(resumed, 270)) == expected


def test_a_short_reply_is_an_error_and_none_of_it_trains(uploaded):
    def cut_short(request, respond):
        if request["PATH_INFO"].endswith("/data/10.jsonl") and request["REQUEST_METHOD"] == "GET":
            line = Path("data/10.jsonl").read_bytes().splitlines(keepends=True)[0]
            span = f"bytes 0-{len(line) - 1}/{len(line)}"
            respond("206 Partial Content", [("Content-Length", str(len(line))), ("Content-Range", span)])
            return [line]

    uploaded.fault = cut_short
    with pytest.raises(DataError, match="data/10.jsonl changed while it was in use"):
        take(from_s3(uploaded), 300)
    uploaded.fault = None
    assert plain(take(from_s3(uploaded), 300)) == plain(take(streamed(source={"pack": True}, cache_dir="other"), 300))


def test_an_outage_is_waited_out(uploaded):
    expected, data = plain(take(streamed(source={"pack": True}), 300)), from_s3(uploaded)
    uploaded.stop()
    threading.Timer(1, uploaded.start).start()
    assert plain(take(data, 300)) == expected


def test_a_busy_server_is_waited_out_with_a_line_in_the_log(web, caplog):
    expected = plain(take(streamed(corpus()), 300))
    data = streamed(f"{web.url}/data/")
    web.faults["/data/7.jsonl"] = [503, "reset", 429]
    assert plain(take(data, 300)) == expected and "7.jsonl cannot be read" in caplog.text


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_each_byte_of_the_columns_used_is_downloaded_about_once(kind, web, monkeypatch):
    monkeypatch.setattr("lm_datamodule.reading.file_input.CHUNK_BYTES", 3 << 20)
    rng = random.Random(0)
    table = pa.table({name: [rng.randbytes(500).hex() for _ in range(12_000)] for name in ("text", "other")})
    if kind == "parquet":
        pyarrow.parquet.write_table(table, "a.parquet", 500, compression="none", write_statistics=False)
    else:
        jsonl("a.jsonl", table.select(["text"]).to_pylist())
    data = streamed(f"{web.url}/a.{kind}", {"pack": True}, seq_len=1000, batch_size=100)
    assert len({tuple(row[:9]) for batch in take(data, 120) for row in batch["input_ids"].tolist()}) == 12_000
    assert 12e6 < web.sent < 1.1 * 12e6


@pytest.mark.parametrize("count", [3, 1100])
def test_text_that_is_not_streamed_is_downloaded_once_and_leaves_no_copy(web, count, cache_dir):
    paths = [jsonl(f"data/{i}.jsonl", [{"text": f"{i}", "question": "q" * 300, "answer": "a"}]) for i in range(count)]
    paths.append(jsonl("data/large.jsonl", [{"text": "x" * 999, "question": "q", "answer": "a"}] * 1100))
    assert text_of(Text([f"{web.url}/{path}" for path in paths])) == text_of(Text(paths), cache_dir="local")
    assert web.sent == sum(Path(path).stat().st_size for path in paths) and not list(cache_dir.rglob("downloads/*"))


def test_a_remote_validation_file_of_the_size_of_a_streamed_one_is_no_copy(web):
    train, val = (jsonl(f"{word}.jsonl", [{"text": f"{word} {i}"} for i in range(50)]) for word in ("abc", "xyz"))
    data = module(Text(f"{web.url}/{train}", val_path=f"{web.url}/{val}", stream=True))
    assert len(data.val_dataloader()) > 50


def test_a_large_download_is_announced_before_it_starts(web, monkeypatch):
    monkeypatch.setattr("lm_datamodule.sources.downloads.LARGE_BYTES", 1000)
    url = f"{web.url}/{jsonl('a.jsonl', [{'text': 'x' * 2000, 'question': 'q', 'answer': 'a'}])}"
    with pytest.warns(UserWarning) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_datamodule.base.storage.File.buffers", lambda _: pytest.fail("downloading"))
        with pytest.raises(pytest.fail.Exception):
            module(Text(url))
    assert "a.jsonl: 0.0 GB will be downloaded" in str(caught[0].message) and "stream=True" in str(caught[0].message)


@pytest.fixture
def hub():
    yield (server := Hub())
    server.stop()


def from_hub(hub, val_fraction=0, **source):
    made = Text(
        dataset="owner/name", stream=True, pack=True, storage_options={"endpoint": hub.url, "token": False}, **source
    )
    return module(made, seq_len=SEQ_LEN, batch_size=4, shuffle=True, val_fraction=val_fraction)


CARD = """---
configs:
- config_name: all
  data_files: "*/train-*"
- config_name: first
  data_dir: a
  data_files:
  - {split: train, path: [train-0.*, train-1.*]}
  - {split: validation, path: held.jsonl}
---
# A card
"""


def publish(hub, card, **files):
    for name, (first, count) in files.items():
        jsonl(f"{name}.jsonl", ({"text": text} for text in texts(first, count)))
    if card:
        write("README.md", card)
    hub.commit()


def test_a_data_set_streams_the_files_that_its_card_names_at_one_commit(hub):
    publish(hub, CARD, **{"a/train-0": (0, 200), "a/train-1": (200, 200), "b/train-0": (400, 200), "a/held": (900, 8)})
    first, whole, commit = from_hub(hub, subset="first"), from_hub(hub, subset="all"), hub.head
    publish(hub, CARD, **{"a/train-1": (700, 150)})
    assert sorted(numbers(take(first, 100))) == list(range(400))
    assert sorted(numbers(first.val_dataloader())) == list(range(900, 908))
    assert sorted(numbers(take(whole, 150))) == list(range(600))
    with pytest.raises(ResumeError, match=f'the data changed.*revision="{commit}"'):
        from_hub(hub, subset="all").load_state_dict(whole.state_dict())
    from_hub(hub, subset="all", revision=commit).load_state_dict(whole.state_dict())
    with pytest.raises(
        ConfigError, match="several subsets. Set subset, or name the files of one. Choose from: all, first"
    ):
        from_hub(hub)
    with pytest.raises(ConfigError, match='no subset "frist". Did you mean "first"'):
        from_hub(hub, subset="frist")


def test_with_no_card_the_names_of_its_files_give_the_splits(hub):
    publish(hub, None, **{"data/train-00000-of-00001": (0, 200), "data/validation-00000-of-00001": (900, 8)})
    data = from_hub(hub)
    assert sorted(numbers(take(data, 50))) == list(range(200)) and len(numbers(data.val_dataloader())) == 8


def test_two_thousand_files_take_a_few_api_calls(hub):
    publish(hub, "---\nlicense: mit\n---\n", **{f"data/part-{i}": (2 * i, 2) for i in range(2000)})
    assert sorted(numbers(take(from_hub(hub), 1000))) == list(range(4000)) and hub.api_calls < 10


def test_a_large_data_set_that_is_not_streamed_is_announced(hub, monkeypatch):
    monkeypatch.setattr("lm_datamodule.sources.downloads.LARGE_BYTES", 1000)
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: 1 / 0)
    publish(hub, None, train=(0, 200))
    with pytest.warns(UserWarning, match="owner/name.*stream=True"), pytest.raises(DataError, match="cannot be loaded"):
        module(Text(dataset="owner/name", storage_options={"endpoint": hub.url, "token": False}))


def test_python_exits_cleanly_while_pieces_are_being_encoded():
    for number in range(30):
        pyarrow.parquet.write_table(
            pa.table({"text": [f"{number} {i} " * 99 for i in range(5000)]}), f"{number}.parquet"
        )
    script = "import lm_datamodule.feed as f, lm_datamodule as m, numpy\n"
    script += "rows = f.Feed(m.Text('*.parquet', stream=True), val_fraction=0).data.divided_rows(1)\n"
    script += "rows.gather(numpy.arange(4))\nraise SystemExit(7)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (7, "")


def test_python_waits_at_exit_for_a_thread_that_a_piece_starts_late():
    """It would abort if that thread came back from Arrow or obstore while it was shutting down."""
    script = "import time; from lm_datamodule.base.background import is_exiting, start_thread\n"
    script += "from lm_datamodule.base.prefetch import prefetch\n"
    script += "def read(): time.sleep(0.3); print('done'); yield\n"
    script += "def encode():\n  is_exiting.wait()\n  with prefetch(read()): time.sleep(0.1)\nstart_thread(encode)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60).stdout == "done\n"
