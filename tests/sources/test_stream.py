"""Text(stream=True), on local files."""

import collections
import gzip
import itertools
import json
import os
import pickle
import re
import signal
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodule import ConfigError, DataError, LMDataModule, Mix, ResumeError, Text
from lm_datamodule.cache.bounded import BoundedCache
from lm_datamodule.cache.store import Cache
from lm_datamodule.cli.main import main
from tests.resume.test_resume import SaveEverywhere, assert_continues
from tests.support import byte_tokenizer, counting, jsonl, module, plain, rows, spelt, write
from tests.training import Recorder, fit, on_ranks, processes

SEQ_LEN = 16


def texts(first, count):
    """With its EOS, each fills a packed row."""
    return [f"<{number:05}>".ljust(SEQ_LEN, "abcdefg"[number % 7]) for number in range(first, first + count)]


def corpus(files=12, each=100):
    for number in range(files):
        jsonl(f"data/{number}.jsonl", ({"text": text, "n": i} for i, text in enumerate(texts(number * each, each))))
    return "data"


def streamed(path="data", source=None, **options):
    made = Text(path, **{"stream": True, "shuffle_shards": 3} | (source or {}))
    return module(made, **{"seq_len": SEQ_LEN, "batch_size": 4, "shuffle": True} | options)


def take(data, batches):
    loader = data.train_dataloader()
    return list(itertools.islice((batch for _ in itertools.count() for batch in loader), batches))


def numbers(batches):
    """Of the documents that are whole in a row."""
    return [int(found) for row in rows(batches) for found in re.findall(r"<(\d{5})>", spelt(row))]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("lm_datamodule.reading.file_input.CHUNK_BYTES", 3000)


def one_file(kind, documents):
    if kind == "parquet":
        pyarrow.parquet.write_table(pa.table({"id": range(len(documents)), "text": documents}), "a.parquet", 70)
    elif kind == "jsonl.gz":
        write("a.jsonl.gz", gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in documents).encode()))
    elif kind == "jsonl":
        write("a.jsonl", "\ufeff" + "".join(json.dumps({"text": text}) + "\r\n" for text in documents))
    else:
        write(f"a.{kind}", {"txt": "<|endoftext|>", "line.txt": "\n", "paragraph.txt": "\n\n"}[kind].join(documents))
    return f"a.{kind}", {"document": kind[:-4]} if "." in kind and kind.endswith("txt") else {}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "jsonl.gz", "txt", "line.txt", "paragraph.txt"])
def test_each_pass_has_every_document_once_and_trace_finds_it(kind, small_pieces):
    path, options = one_file(kind, texts(0, 1200))
    data = streamed(path, {"pack": True, **options})
    found = numbers(take(data, 600))
    assert sorted(found[:1200]) == sorted(found[1200:]) == list(range(1200)) and found[:1200] != found[1200:]
    assert (len(data.state_dict()["sources"][0]["progress"]["group_rows"]) > 4) == (kind != "jsonl.gz")
    for step in (0, 77, 299, 431):
        for row, number in zip(data.trace(step), found[4 * step :]):
            line = {"txt": 1, "paragraph.txt": 2 * number + 1}.get(kind, number + 1)
            assert [(os.path.basename(place.file), place.line) for place in row.places] == [(path, line)]


def test_a_long_text_is_cut_at_line_ends_and_loses_under_a_row_for_each_group(small_pieces):
    write("a.txt", "\n".join(texts(0, 1200)))
    data = streamed("a.txt", shuffle=False, batch_size=1)
    found = take(data, 1270)
    counts = data.state_dict()["sources"][0]["progress"]["group_rows"]
    assert len(counts) == 4 and 1200 * 17 + 6 - SEQ_LEN * sum(counts) <= 4 * SEQ_LEN
    assert numbers(found) == sorted(set(numbers(found)))
    for step in (5, 700, 1200):
        (row,) = data.trace(step)
        following = re.search(r"\n(?:<\|endoftext\|>)?<(\d{5})>", row.text + data.trace(step + 1)[0].text[1:])
        assert row.places[0].line == int(following[1])


def test_many_small_files_share_pieces(small_pieces):
    for number, text in enumerate(texts(0, 1100)):
        write(f"data/{number}.txt", text)
    data = streamed(source={"pack": True})
    found = numbers(take(data, 275))
    assert sorted(found) == list(range(1100)) and len(data.state_dict()["sources"][0]["progress"]["group_rows"]) == 3
    assert data.trace(9)[0].places[0].file.endswith(f"/{found[36]}.txt")


def test_the_start_reads_one_piece_and_a_late_resume_one_group(encoded):
    corpus(files=40)
    data = streamed()
    assert not encoded and streamed(max_tokens=1e9).trace(0) and len(encoded) == 1
    take(data, 800)
    state, expected = data.state_dict(), plain(take(data, 100))
    (resumed := LMDataModule(data.source, **vars(data.options) | {"cache_dir": "other"})).load_state_dict(state)
    time.sleep(0.3)  # for the first module's threads
    encoded.clear()
    resumed.setup("fit")
    assert len(resumed.train_dataloader()) == len(data.train_dataloader()) and len(encoded) == 3
    assert plain(take(resumed, 100)) == expected


def test_an_epoch_is_an_estimate_of_one_pass_or_the_budget(small_pieces):
    path, _ = one_file("parquet", texts(0, 2100))
    assert len(streamed(path, {"pack": True}).train_dataloader()) == pytest.approx(2100 / 4, rel=0.25)
    assert len(list(streamed(path, max_tokens=64 * 700).train_dataloader())) == 700


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ({}, {"isolate_documents": True, "phases": [{"after_tokens": 0, "seq_len": 4}, {"after_tokens": 9000}]}),
        ({"pack": True, "filters": [["n", "<", 60]], "template": "{n}{text}"}, {"skip": [{"step": 3, "steps": 20}]}),
    ],
)
def test_every_checkpoint_of_a_stream_resumes_exactly(source, options):
    def data():
        return streamed(corpus(files=6), source, batch_size=32, val_fraction=0.1, max_tokens=20_000, **options)

    saver, settings = SaveEverywhere(), {"accumulate_grad_batches": 2, "limit_val_batches": 1, "max_epochs": 1}
    unbroken = fit(data(), callbacks=[saver], **settings)
    for path, step in saver.saved[::5]:
        assert_continues(unbroken, fit(data(), path, **settings), step)


def test_ranks_and_workers_get_slices_of_the_same_batches_with_the_true_divisor():
    corpus()
    whole = take(streamed(isolate_documents=True, batch_size=64), 40)
    for rank in (0, 1):
        half = streamed(isolate_documents=True, batch_size=32, num_workers=rank)
        half.setup("fit", rank=rank, world_size=2)
        for ours, theirs in zip(take(half, 40), whole):
            assert ours["targets"].equal(theirs["targets"][32 * rank :][:32])
            assert ours["loss_divisor"] == theirs["num_targets"] / 2


def test_a_stream_goes_on_in_a_mix_and_keeps_its_place_while_it_is_out():
    def mixed(state, **weights):
        sources = {"web": Text("data", stream=True, shuffle_shards=3, pack=True), "ids": counting(200, first=1)}
        source = Mix({name: sources[name] for name in weights}, weights=weights)
        data = LMDataModule(source, seq_len=SEQ_LEN, batch_size=4, val_fraction=0, tokenizer=byte_tokenizer())
        data.load_state_dict(json.loads(json.dumps(state)))
        return data

    expected, data = numbers(take(streamed(corpus(), {"pack": True}), 200)), streamed(source={"pack": True})
    found = numbers(take(data, 50))
    for weights in ({"web": 3, "ids": 1}, {"ids": 1}, {"web": 1, "ids": 1}):
        data = pickle.loads(pickle.dumps(mixed(data.state_dict(), **weights)))
        batches = take(data, 40)
        own = [row for row, of in zip(rows(batches), rows(batches, "source_ids")) if data.source_names[of] == "web"]
        found += [int(spelt(row)[1:6]) for row in own]
    assert found == expected[:400]
    assert [int(row.text[1:6]) for row in data.trace(7)] == expected[28:32]


def test_a_bad_row_stops_the_run_at_its_line_and_the_checkpoint_goes_on_with_skip(small_pieces, caplog):
    lines = [json.dumps({"text": text}) for text in texts(0, 1200)]
    write("a.jsonl", "\n".join([*lines[:1100], "{broken", *lines[1100:]]))
    saver = ModelCheckpoint("saved", "last", every_n_train_steps=1, enable_version_counter=False)
    first, options = Recorder(), {"shuffle": False, "max_tokens": 1200 * SEQ_LEN}
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(DataError, match="a.jsonl, line 1101: .*on_error.*leave the file as it is"),
    ):
        patch.setattr("lm_datamodule.loading.training._STREAM_TOKENS", 256)
        fit(
            streamed("a.jsonl", {"pack": True}, **options),
            model=first,
            callbacks=[saver],
            enable_checkpointing=True,
            max_epochs=1,
        )
    second = fit(
        data := streamed("a.jsonl", {"pack": True, "on_error": "skip"}, **options), "saved/last.ckpt", max_epochs=1
    )
    assert len(first.inputs) > 100
    assert sorted(int(spelt(row)[1:6]) for batch in first.inputs + second.inputs for row in batch) == list(range(1200))
    assert "1 row(s) left out as bad" in caplog.text and "1 row left out as bad" in str(data.summary())


def test_a_stream_that_is_mostly_bad_or_gives_no_row_is_refused():
    for number in range(5):
        write(f"data/{number}.jsonl", json.dumps({"text": "x" * 3000}) + "\nbad\nbad\n")
    with pytest.raises(DataError, match="rows are bad, which is too many"):
        take(streamed(source={"on_error": "skip"}), 999)
    with pytest.raises(DataError, match="gives no row.*filters left out 500 rows"):
        take(streamed(corpus(files=5), {"filters": [["n", "<", 0]]}), 1)


@pytest.mark.parametrize("seed", range(4))
def test_one_file_of_bad_rows_stops_neither_a_run_nor_a_resume(seed):
    write(Path(corpus(), "3.jsonl"), "{broken\n" * 1000)
    data = streamed(source={"on_error": "skip"}, seed=seed, batch_size=32)
    for _ in range(12):
        take(data, 3)
        state, data = data.state_dict(), streamed(source={"on_error": "skip"}, seed=seed, batch_size=32)
        data.load_state_dict(state)
    assert data.tokens_seen == 36 * 32 * SEQ_LEN


def test_a_row_group_that_fills_its_file_counts_for_all_of_it(small_pieces):
    for number in range(5):
        pyarrow.parquet.write_table(pa.table({"text": texts(1000 * number, 1000)}), f"{number}.parquet")
    assert len(streamed("*.parquet", {"pack": True}).train_dataloader()) == pytest.approx(1250, rel=0.02)


def test_a_resume_notices_other_files_and_an_edit_of_the_group_that_it_was_in(monkeypatch):
    monkeypatch.setattr("lm_datamodule.sources.streamed._SAMPLE_BYTES", 9)  # so the edit is not at the file's ends
    take(data := streamed(corpus(), shuffle=False), 30)
    state, path = data.state_dict(), Path("data/1.jsonl")
    path.write_bytes(path.read_bytes().replace(b"aaa", b"zzz"))
    with pytest.raises(ResumeError, match="the stream gives other rows.*data/1.jsonl"):
        streamed(shuffle=False).load_state_dict(state)
    with pytest.warns(UserWarning, match="starts afresh"):
        (restarted := streamed(shuffle=False, on_change="restart")).load_state_dict(state)
    assert numbers(take(restarted, 1))[0] == 0
    with pytest.raises(ResumeError, match="12 files then, 13 now"):
        streamed(corpus(files=13), shuffle=False).load_state_dict(state)
    with pytest.raises(ResumeError, match="other data: stream was True and is now None. "):
        module(Text("data"), seq_len=SEQ_LEN).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: streamed(source={"fraction": 0.5}), "fraction needs the size"),
        (lambda: streamed(source={"max_documents": 5}), "max_documents needs the size"),
        (lambda: streamed(test_fraction=0.1), "test_fraction needs the size"),
        (lambda: Mix({"a": Text("data", stream=True)}), "Give the Mix weights"),
        (lambda: Mix({"a": Text("data", stream=True)}, temperature=2), "Give the Mix weights"),
        (lambda: Mix({"a": Text("data", stream=True)}, weights={"a": 1}, max_passes=2), "max_passes cannot apply"),
        (lambda: Text("data", shuffle_shards=2), "goes with stream=True"),
        (
            lambda: streamed(write("a.txt", "One text"), val_fraction=0.01),
            "too few documents.*val_path, set val_fraction=0",
        ),
        (lambda: streamed(cache_limit=2000), "A chunk of .*jsonl has 3,.* bytes, and cache_limit leaves 2,000"),
        (lambda: streamed(cache_limit=8000), "Set shuffle_shards=1, or raise"),
        (lambda: streamed().export("out"), "no end to export"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(make, message):
    corpus()
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_piece_whose_tokens_outgrow_the_limit_is_refused():
    write("a.txt.gz", gzip.compress(b"a " * 100_000))
    with pytest.raises(ConfigError, match="a.txt.gz: cache_limit leaves 50,000 bytes"):
        take(streamed("a.txt.gz", cache_limit=50_000), 1)


def test_inspect_estimates_a_stream_and_cache_clears_it(capsys, cache_dir):
    main(
        [
            "inspect",
            "data=text",
            f"data.source.path={corpus()}",
            "data.source.stream=true",
            "data.seq_len=16",
            "--html",
            "a.html",
        ]
    )
    printed = capsys.readouterr().out
    assert re.search(r"text +train +12 +1,1\d\d ", printed) and "its sizes are estimates" in printed
    main(["cache"])
    assert "streamed text" in capsys.readouterr().out
    main(["cache", "--clear"])
    assert not list(cache_dir.rglob("*.bin"))


def _hold_pieces(ready):
    from lm_datamodule.encoding import chunks

    chunks._run_encoder = lambda *_: (ready.set(), time.sleep(300))
    os.environ["LM_DATAMODULE_CACHE"] = os.path.abspath("shared")
    take(streamed(), 1)


def _in_folder(folder, function, *arguments):
    os.chdir(folder)
    function(*arguments)


def test_a_rank_that_dies_while_it_holds_a_piece_stalls_no_other():
    expected, context = plain(take(streamed(corpus()), 60)), processes()
    holder = context.Process(target=_in_folder, args=(os.getcwd(), _hold_pieces, ready := context.Event()))
    holder.start()
    assert ready.wait(60)
    threading.Timer(0.5, holder.kill).start()
    assert plain(take(streamed(cache_dir="shared"), 60)) == expected and not holder.is_alive()


LIMIT = 60_000


class Watcher(Callback):
    """Notes the batches and the size of the cache, in files that outlast a kill."""

    def __init__(self, last_step):
        self.last_step = last_step

    def on_train_batch_end(self, trainer, model, *_):
        with BoundedCache(Cache(), LIMIT).lock_room():
            size = Cache().manifests()["streams"]["bytes"]
        with open(f"seen-{trainer.world_size}-{trainer.global_rank}.jsonl", "a") as file:
            file.write(json.dumps([trainer.global_step, model.inputs[-1], size]) + "\n")
        if trainer.global_step == self.last_step:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def _limited(batch_size, **options):
    return streamed(source={"pack": True}, batch_size=batch_size, max_tokens=SEQ_LEN * 12_000, **options)


def _leg(ranks, ckpt_path, last_step):
    if last_step and (child := os.fork()):
        return os.waitpid(child, 0)[1]
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=20, save_top_k=-1)
    callbacks = {"callbacks": [Watcher(last_step), saver], "enable_checkpointing": True}
    fit(_limited(120 // ranks, cache_limit=LIMIT), ckpt_path, max_epochs=1, **callbacks)


def test_ten_times_the_limit_is_killed_on_two_ranks_and_goes_on_with_three():
    corpus(files=120)
    expected = [batch["input_ids"].tolist() for batch in take(_limited(120, cache_dir="unlimited"), 100)]
    assert sum(path.stat().st_size for path in Path("unlimited").rglob("*.bin")) > 10 * LIMIT
    assert all(on_ranks(2, _leg, 2, None, 47))
    on_ranks(3, _leg, 3, "saved/step=40.ckpt", None)
    found, sizes = {}, []
    for ranks in (2, 3):
        steps = collections.defaultdict(list)
        for rank in range(ranks):
            for step, batch, size in map(json.loads, Path(f"seen-{ranks}-{rank}.jsonl").read_text().splitlines()):
                steps[step] += batch
                sizes.append(size)
        found |= steps
    assert list(found.values()) == expected and LIMIT // 2 < max(sizes) <= LIMIT
    assert len({tuple(row) for batch in expected for row in batch}) == 12_000
