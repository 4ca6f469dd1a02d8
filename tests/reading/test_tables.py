import bz2
import gzip
import json
import lzma

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import QA, DataError, Text
from lm_datamodule.reading import text
from tests.support import jsonl, module, text_of, write

ROWS = [
    {"question": "a, b", "answer": "007"},
    {"question": 'é "x"\ny', "answer": "NA"},
    {"question": "c", "answer": "true"},
]
EXPECTED = 'a, b\n007|é "x"\ny\nNA|c\ntrue|'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"a, b",007\n"é ""x""\ny",NA\nc,true\n'
SEMICOLONS = 'question;answer\na, b;007\n"é ""x""\ny";NA\nc;true\n'
FILES = {
    "clean.jsonl": JSONL,
    "UPPER.JSONL": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blanks.ndjson": "\n" + JSONL.replace("\n", "\n  \n").rstrip(),
    "mac.jsonl": JSONL.replace("\n", "\r"),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    **{
        f"pandas_{form}.json": pd.DataFrame(ROWS).to_json(orient=form)
        for form in ("columns", "index", "split", "table")
    },
    "keys.jsonl": JSONL.replace('"question"', '" Question"'),
    "nan_elsewhere.jsonl": JSONL.replace("}", ', "score": NaN}'),
    "empty_row.jsonl": '{"question": "", "answer": ""}\n' + JSONL,
    "list.json": json.dumps(ROWS),
    "pretty.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"data": ROWS, "version": 1}),
    "wrapped_later.json": json.dumps({"version": 1, "pairs": ROWS}),
    "clean.csv": CSV,
    "excel.csv": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n",
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": SEMICOLONS.replace(";", "\t"),
    "clean.tsv": SEMICOLONS.replace(";", "\t"),
    "titled.csv": "My question list,\n\n" + CSV,
    "header.csv": CSV.replace("question,answer", ' Question , "ANSWER"'),
    "spaced.csv": 'question, answer\n"a, b", 007\n"é ""x""\ny", NA\nc, true\n',
    "joined.csv": CSV.replace("c,true", "question,answer\nc,true"),
    "a.jsonl.gz": gzip.compress(JSONL[:30].encode()) + gzip.compress(JSONL[30:].encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.json.XZ": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": b"".join(pa.compress(part.encode(), "zstd", asbytes=True) for part in (JSONL[:30], JSONL[30:])),
}


def with_a_long_window(content):
    """As `zstd --long=31` writes a stream of unknown size."""
    compressor = text.zstd.ZstdCompressor(options={text.zstd.CompressionParameter.window_log: 31})
    return compressor.compress(content.encode()) + compressor.flush()


FILES["long.jsonl.zst"] = with_a_long_window(JSONL)


@pytest.mark.parametrize("chunk", [7, 1 << 20])
@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_table_gives_the_same_tokens(name, chunk, monkeypatch):
    monkeypatch.setattr(text, "READ_BYTES", chunk)
    assert text_of(QA(write(name, FILES[name])), seq_len=50) == EXPECTED


def test_parquet_gives_them_too():
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), "a.parquet", row_group_size=2)
    assert text_of(QA("a.parquet"), seq_len=50) == EXPECTED


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_and_so_does_arrow(writer):
    table = pa.Table.from_pylist(ROWS)
    with writer("a.arrow", table.schema) as file:
        file.write(table)
    assert text_of(QA("a.arrow"), seq_len=50) == EXPECTED


@pytest.mark.parametrize("content", ['["a", "b"]', '{"text": ["a", "b"]}', '{"text": {"0": "a", "1": "b"}}'])
def test_a_json_file_may_be_one_column(content):
    assert text_of(Text(write("a.json", content))) == "a|b|"
    with pytest.raises(DataError, match='set format="json"'):
        module(Text(write("a.jsonl", content)))
    assert text_of(Text("a.jsonl", format="json")) == "a|b|"


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_half_an_emoji_is_replaced_and_counted(name):
    source = Text(write(name, '{"text": "cut \\ud83d"}\n{"text": "\\ud83d\\ude00", "unused": "\\ud83d"}'))
    assert text_of(source) == "cut \ufffd|😀|"
    assert "1 row with half of a surrogate pair" in str(module(source).summary())


def test_stray_quotes_do_not_join_the_rows_of_a_tsv_file():
    path = write("a.tsv", 'question\tanswer\n"Go on\ta\nNext\tb\nshe said."\tc\n')
    with pytest.raises(DataError, match='a.tsv, line 2: .*format="tsv-unquoted".*format="csv"'):
        module(QA(path))
    assert text_of(QA(path, format="tsv-unquoted"), seq_len=50) == '"Go on\na|Next\nb|she said."\nc|'
    assert text_of(QA(path, format="csv"), seq_len=50) == "Go on\ta\nNext\tb\nshe said.\nc|"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["clean.jsonl", "clean.csv", "lines.json"])
def test_another_encoding_is_never_guessed(name, encoding):
    write(name, FILES[name].encode(encoding))
    place = "" if encoding == "utf-16" else f", line {3 if name == 'clean.csv' else 2}: byte 0xe9"
    with pytest.raises(DataError, match=f"{name}{place} is not valid utf-8. Set encoding"):
        module(QA(name))
    assert text_of(QA(name, encoding=encoding), seq_len=50) == EXPECTED


def test_empty_files_and_rows_add_nothing():
    for name in ("a.jsonl", "b.csv", "c.json", "d.parquet", "e.txt", "f.jsonl.gz"):
        write(f"data/{name}", "")
    jsonl("data/g.jsonl", [{"text": ""}, {"text": "a"}, {"text": ""}])
    write("data/h.json", "[]")
    write("data/i.csv", "text\n")
    assert text_of(Text("data")) == "a|"
    with pytest.raises(DataError, match="is empty"):
        module(Text("data/a.jsonl"))


def test_json_numbers_keep_their_spelling():
    path = write("a.jsonl", '{"text": 1.50}\n{"text": 123456789012345678901234567890}\n{"text": true}\n')
    assert text_of(Text(path)) == "1.50|123456789012345678901234567890|true|"


def test_a_column_may_be_nested():
    rows = [{"answers": {"text": ["x", "y"]}, "a.b": "dotted"}]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    for path in (jsonl("a.jsonl", rows), "a.parquet"):
        assert text_of(Text(path, column="answers.text.1")) == "y|"
        assert text_of(Text(path, column="a.b")) == "dotted|"


def test_format_overrides_the_extension():
    assert text_of(Text(write("a.txt", '{"text": "hi"}'), format="jsonl")) == "hi|"
    assert text_of(Text(write("a.tsv", 'text\n"Hi" she said\n'), format="tsv-unquoted")) == '"Hi" she said|'


def test_a_very_long_cell_is_whole():
    cell = "word " * 500_000
    assert text_of(Text(write("a.csv", f"id,text\n1,{cell}\n"))) == cell + "|"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": null}\n', 'a.jsonl, line 3: "text" is null'),
        ("a.jsonl", '{"text": NaN}\n', 'line 1: "text" is null'),
        ("a.jsonl", '{"text": "a"}\n{"body": "b", "id": 1}\n', "line 2: there is no column \"text\".*'body', 'id'"),
        ("a.jsonl", '{"text": "a"}\n{}\n', 'line 2: there is no column "text"'),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"text": ["a"]}\n', 'not text.*"text.0"'),
        ("a.jsonl", '"text"\n', "a row must be an object"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"\n', "a.json, line 4: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": null}]', 'line 3: "text" is null'),
        ("a.csv", "id;body\n1;a\n", "line 1: there is no column \"text\". The columns are: 'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: this row has 3 cells and the header has 2"),
        ("a.csv", "id,text\n1\n", "line 2: this row has 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote is stray or never closed"),
        ("a.csv", "id,type,body\n1,text,a\n2,image,b\n", 'line 1: there is no column "text"'),
        ("a.csv", "id,text,source\nhi,book\n", "line 2: this row has 2 cells and the header has 3"),
        ("a.csv", "id,text,\n1,red, green\n", "line 2: this row has 3 cells and the header has 2"),
        ("a.json", '{"text": "a"}\n{"comments": [{"text": "b"}]}', 'line 2: there is no column "text"'),
        ("a.json", '{"data": [{"text": "a"}], "more": [{"text": "b"}]}', "not clear which"),
        ("a.json", '{"examples": [{"text": "shot"}], "text": "real"}', "not clear which"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.parquet", "not parquet", "a.parquet is not a whole Parquet file"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "a.jsonl.gz is not a whole .gz file"),
        ("a.jsonl.zst", pa.compress(b'{"text": "a"}\n' * 99, "zstd", asbytes=True)[:-3], "not a whole .zst file"),
        ("a.xlsx", "PK", "a.xlsx is not text"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    with pytest.raises(DataError, match=message):
        module(Text(write(name, content)))


def test_a_null_in_parquet_names_its_row():
    pyarrow.parquet.write_table(pa.table({"text": ["a", "b", None]}), "a.parquet", row_group_size=2)
    with pytest.raises(DataError, match='a.parquet, row 3: "text" is null'):
        module(Text("a.parquet"))


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "a"}\n{"text": "%s"}'), ("a.json", '[\n{"text": "%s"}]'), ("a.csv", "text\n%s")],
)
def test_a_row_past_the_limit_is_refused(name, form):
    with pytest.raises(DataError, match="line 2: this row is larger than the limit of 64 MiB"):
        module(Text(write(name, form % ("a" * (65 << 20)))))
