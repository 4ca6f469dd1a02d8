"""A stream validates on a bounded sample of the hash share that it leaves out of training."""

import collections
import gzip
import json
import re
import threading
import time

import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import ConfigError, Text
from lm_datamodule.base import remote
from tests.support import jsonl, module, plain, rows, spelt, text_of, write

SEQ_LEN = 64


def text(number):
    """With its EOS, it fills a packed row."""
    return f"<{number:05}>".ljust(SEQ_LEN, "abcdefg"[number % 7])


def numbers(batches):
    found = (re.search(r"<(\d{5})>", spelt(row)) for row in rows(batches, "input_ids"))
    return {int(match[1]) for match in found if match}


def made(path, val_fraction=0.1, stream=True, seed=0, **options):
    source = Text(path, stream=stream, pack=True, **options)
    return module(source, seq_len=SEQ_LEN, val_fraction=val_fraction, shuffle=True, seed=seed)


def saved(name, first, count):
    records = [{"text": text(number), "n": number, "repo": number // 10} for number in range(first, first + count)]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if name.endswith("parquet"):
        write(name, "")
        pyarrow.parquet.write_table(
            pa.Table.from_pylist(records), name, 20 if "groups" in name else None, compression="none"
        )
    elif name.endswith("txt"):
        write(name, "".join(record["text"] + "<|endoftext|>" for record in records))
    else:
        write(name, gzip.compress(lines.encode(), 0) if name.endswith(".gz") else lines)


@pytest.mark.parametrize("options", [{}, {"template": "{text}", "filters": [["n", ">", 99]]}, {"split_by": "repo"}])
def test_a_small_stream_has_the_split_that_it_would_have_if_encoded_whole(options):
    for number in range(4):
        saved(f"data/{number}.jsonl", 200 * number, 200)
    whole, stream = made("data", stream=False, **options), made("data", **options)
    assert numbers(stream.val_dataloader()) == numbers(whole.val_dataloader()) != set()
    assert plain(stream.val_dataloader()) == plain(made("data", seed=1, **options).val_dataloader())
    assert numbers([*stream.train_dataloader(), *stream.train_dataloader()]) == numbers(whole.train_dataloader())


@pytest.fixture
def small_sample(monkeypatch):
    """64 KiB stands for the 64 MiB."""
    monkeypatch.setattr("lm_datamodule.reading.stream_sample.SAMPLE_BYTES", 64 << 10)
    monkeypatch.setattr("lm_datamodule.reading.stream_sample.LEAST_BYTES", 16)
    monkeypatch.setattr("lm_datamodule.reading.text.READ_BYTES", 1 << 10)
    monkeypatch.setattr("lm_datamodule.reading.file_input.CHUNK_BYTES", 8 << 10)


@pytest.mark.parametrize(
    ("ending", "files"),
    [("jsonl", 1), ("jsonl", 4), ("jsonl", 2000), ("jsonl.gz", 4), ("groups.parquet", 4), ("parquet", 4), ("txt", 4)],
)
def test_a_large_stream_validates_on_a_bounded_sample_of_all_its_domains(small_sample, ending, files):
    for number in range(files):
        saved(f"data/{number}.{ending}", 12_000 // files * number, 12_000 // files)
    held, share = numbers(made("data", 0.25).val_dataloader()), numbers(made("data", 0.25, False).val_dataloader())
    assert held < share and 100 < len(held) < 450  # a quarter of the 600 to 1,000 documents that fill 64 KiB
    by_domain = collections.Counter(number // 3000 for number in held)
    assert len(by_domain) == 4 and max(by_domain.values()) < 2 * min(by_domain.values())


def test_only_the_documents_that_validate_are_tokenized():
    saved("a.jsonl", 0, 1000)
    (member,) = made("a.jsonl").feed.data.members.values()
    assert member.splits["val"].indexed_corpus.documents == member.splits["val"].rows.count < 130


def test_the_start_of_a_document_is_evaluated_only_if_training_leaves_the_document_out(small_sample):
    for number in range(40):  # each place ends a little way into a second document, too early to know its hash
        documents = (f"<{number + first:05}>" + "word " * 300 for first in (0, 100))
        write(f"data/{number}.txt", "<|endoftext|>".join(documents))
    data = made("data", 0.5)
    held = numbers(data.val_dataloader())
    assert held and not held & numbers([*data.train_dataloader(), *data.train_dataloader()])


def test_a_tiny_fraction_holds_out_one_document_which_does_not_train():
    saved("a.jsonl", 0, 50)
    data = made("a.jsonl", 1e-9)
    held = numbers(data.val_dataloader())
    assert len(held) == 1 and numbers(data.train_dataloader()) == set(range(50)) - held
    with pytest.raises(ConfigError, match='too few values of "repo"'):
        made("a.jsonl", 1e-9, split_by="repo")
    with pytest.raises(ConfigError, match="filters left out 50 rows"):
        made("a.jsonl", filters=[["n", "<", 0]])


def test_the_nearest_document_is_found_without_tokenizing_all():
    saved("a.jsonl", 0, 1000)
    (member,) = made("a.jsonl", 1e-9).feed.data.members.values()
    assert member.splits["val"].rows.count == 1 and member.splits["val"].indexed_corpus.documents < 200


@pytest.mark.parametrize("val_fraction", [1e-9, 0.6])
def test_a_longest_field_that_many_rows_share_does_not_send_them_all_to_validation(val_fraction):
    jsonl("a.jsonl", ({"rule": f"Rule {n % 5}. " * 5, "n": f"<{n:05}>"} for n in range(1000)))
    with pytest.raises(ConfigError, match=r"a.jsonl, line \d: many documents .* Set split_by"):
        made("a.jsonl", val_fraction, template="{rule}{n}")
    assert 60 < len(numbers(made("a.jsonl", template="{rule}{n}", split_by="n").val_dataloader())) < 140


def test_remote_places_are_read_side_by_side(web, monkeypatch):
    for number in range(20):
        jsonl(f"data/{number}.jsonl", ({"text": text(20 * number + n)} for n in range(20)))
    read_range, under_way, most = remote.read_range, set(), []

    def slowly(*arguments):
        under_way.add(threading.get_ident())
        time.sleep(0.05)
        most.append(len(under_way))
        under_way.discard(threading.get_ident())
        return read_range(*arguments)

    monkeypatch.setattr(remote, "read_range", slowly)
    urls = [f"{web.url}/data/{number}.jsonl" for number in range(20)]
    options = {"val_fraction": 0.1, "seq_len": SEQ_LEN}
    assert text_of(Text(urls, stream=True), "val", **options) == text_of(Text("data"), "val", **options)
    assert max(most) >= 8
