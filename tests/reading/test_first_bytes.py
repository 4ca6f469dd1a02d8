import gzip
import os
import random
import re

import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import QA, Chars, DataError, Shards, Text
from tests.support import megatron, module, text_of, write

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 4096000\n"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((Text, f"a.{extension}") for extension in ("txt", "jsonl", "json", "csv", "parquet", "jsonl.zst", "txt.gz")),
        *((Shards, f"a.{extension}") for extension in ("bin", "npy", "txt")),
        (QA, "a.tsv"),
        (Chars, "a.txt"),
    ],
)
def test_a_git_lfs_pointer_is_named(kind, name):
    with pytest.raises(DataError, match=f"{name} is a Git LFS pointer"):
        module(kind(write(name, POINTER)))


def test_so_is_one_in_place_of_an_index():
    megatron("a", [[[1, 2, 3]]])
    write("a.idx", POINTER)
    with pytest.raises(DataError, match="a.idx is a Git LFS pointer"):
        module(Shards("a.bin"))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.json"])
def test_a_binary_file_is_not_blamed_on_its_encoding(name):
    with pytest.raises(DataError, match=f"{name} is binary") as caught:
        module(Text(write(name, random.Random(0).randbytes(3000))))
    assert "encoding" not in str(caught.value)


def test_the_advice_for_a_misnamed_file_works():
    pyarrow.parquet.write_table(pa.table({"text": ["table"]}), "part-0")
    with pytest.raises(DataError, match='set format="parquet"'):
        module(Text("part-0"))
    assert text_of(Text("part-0", format="parquet")) == "table|"
    with pytest.raises(DataError, match="add .gz to its name"):
        module(Text(write("a.txt", gzip.compress(b"packed"))))
    os.rename("a.txt", "a.txt.gz")
    assert text_of(Text("a.txt.gz")) == "packed|"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_the_advice_for_utf16_with_no_mark_works(encoding):
    with pytest.raises(DataError) as caught:
        module(Text(write("a.txt", "wide text".encode(encoding))))
    assert text_of(Text("a.txt", encoding=re.search('encoding="(.*?)"', str(caught.value))[1])) == "wide text|"


PAGE = "<!DOCTYPE html>\n<html><head><title>x</title></head><body>hi, there</body></html>\n"


@pytest.mark.parametrize(
    "page", [PAGE, "\ufeff\n\n<!-- a\nnote --><HTML lang=en>" + "<p>Log in</p>\n" * 9000], ids=["short", "long"]
)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(
            (Text, f"a.{extension}")
            for extension in ("json", "jsonl", "csv", "parquet", "arrow", "jsonl.gz", "txt.zst")
        ),
        (QA, "a.tsv"),
        (Shards, "a.bin"),
    ],
)
def test_a_web_page_in_place_of_data_is_named(kind, name, page):
    with pytest.raises(DataError, match=f"{name} is a web page.*Fetch the file itself"):
        module(kind(write(name, page), **{"dtype": "uint16"} if kind is Shards else {}))


def test_a_web_page_may_be_text_or_stand_in_a_row_or_be_skipped():
    assert text_of(Text(write("a.html", PAGE))) == text_of(Text(write("a.json", PAGE), format="text")) == PAGE + "|"
    assert text_of(Text(write("a.csv", f'text\n"{PAGE}"'))) == PAGE + "|"
    files = [write("b.jsonl", '{"text": "first"}'), write("c.jsonl", PAGE), write("d.jsonl", '{"text": "last"}')]
    assert text_of(Text(files, on_error="skip")) == "first|last|"
