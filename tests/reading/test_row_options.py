"""`filters`, `on_error`, `template` and `document`, in every format."""

import datetime
import gzip
import random
import re

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import QA, Chars, ConfigError, DataError, LMDataModule, ResumeError, Text
from lm_datamodule.cli.main import main
from lm_datamodule.reading import file_input, inputs, text
from tests.support import jsonl, module, text_of, write

FORMATS = {"jsonl": 1, "json": 1, "csv": 2, "tsv": 2, "parquet": 1, "dataset": 1}  # with the first row's line


def saved(rows, format):
    """The options of a source that reads these rows."""
    table = pa.Table.from_pylist(rows)
    if format == "dataset":
        return {"dataset": datasets.Dataset(table)}
    if format == "parquet":
        pyarrow.parquet.write_table(table, "a.parquet", row_group_size=7)
    elif format in ("csv", "tsv"):
        pd.DataFrame(rows).to_csv(f"a.{format}", sep="," if format == "csv" else "\t", index=False)
    else:
        jsonl(f"a.{format}", rows)
    return {"path": f"a.{format}"}


def places(source):
    collection = module(source, seq_len=1).feed.data.splits("train")[0].indexed_corpus
    return [collection.place(number).line for number in range(collection.documents)]


def account(source, **options):
    return module(source, **options).summary().text(examples=99)


@pytest.mark.parametrize("format", FORMATS)
def test_filters_keep_the_rows_that_pyarrow_keeps(format):
    rng = random.Random(0)
    values = {"score": [1, 2, 10], "share": [0.5, 2.5], "lang": ["en", "de", "fr"], "ok": [True, False]}
    rows = [{"text": f"{i}", **{name: rng.choice([*own, None]) for name, own in values.items()}} for i in range(60)]
    way, table = saved(rows, format), pa.Table.from_pylist(rows)

    def condition():
        name, operator = rng.choice(list(values)), rng.choice(["==", "=", "!=", "<", "<=", ">", ">=", "in", "not in"])
        return name, operator, rng.sample(values[name], 2) if "in" in operator else rng.choice(values[name])

    for _ in range(25):
        groups = [[condition() for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(1, 2))]
        filters = groups if len(groups) > 1 else groups[0]
        if kept := table.filter(pyarrow.parquet.filters_to_expression(filters))["text"].to_pylist():
            source = Text(**way, filters=filters)
            assert text_of(source, seq_len=1) == "|".join(kept) + "|", filters
    assert places(source) == [int(number) + FORMATS[format] for number in kept]
    assert f"{60 - len(kept)} rows left out by filters" in account(source, seq_len=1)


def test_filters_take_dates_nested_columns_and_null():
    rows = [
        {"text": f"{day}", "at": datetime.datetime(2024, 1, day), "meta": {"n": day % 2 or None}} for day in (1, 2, 3)
    ]
    way = saved(rows, "parquet")
    for wanted in ("2024-01-02", datetime.date(2024, 1, 2)):
        assert text_of(Text(**way, filters=[("at", "<=", wanted)]), seq_len=1) == "1|2|"
    assert text_of(Text(**way, filters=[("meta.n", "==", None)]), seq_len=1) == "2|"


@pytest.mark.parametrize("format", FORMATS)
def test_a_filter_that_cannot_work_is_an_error(format):
    way = saved([{"text": "a", "score": 10, "lang": "en"}], format)
    with pytest.raises(DataError, match="no column \"scor\". The columns are: 'text', 'score'"):
        module(Text(**way, filters=[["scor", ">", 1]]))
    with pytest.raises(DataError, match="\"lang\" is 'en', which a filter cannot compare with 1"):
        module(Text(**way, filters=[["lang", ">", 1]]))
    with pytest.raises(DataError, match="filters left out 1 rows"):
        module(Text(**way, filters=[["score", ">", 10]]))


@pytest.mark.parametrize("filters", [["a", ">", 1], [["a", "=>", 1]], [["a", "in", "en"]], [["a", ">", [1]]], "a > 1"])
def test_a_misspelt_filter_is_refused_at_once(filters):
    with pytest.raises(ConfigError, match="filters"):
        Text("a.jsonl", filters=filters)


@pytest.mark.parametrize("format", FORMATS)
def test_a_template_takes_empty_fields_but_not_empty_rows(format):
    rows = [
        {"title": "T", "body": "a", "n": 1},
        {"title": None, "body": "b", "n": 2},
        {"title": None, "body": None, "n": 3},
    ]
    way = saved(rows, format)
    with pytest.raises(DataError, match=f'{2 + FORMATS[format]}: the template.s fields .* empty.*on_error="skip"'):
        module(Text(**way, template="{title}:{body}"))
    source = Text(**way, template="{title}:{body}", on_error="skip")
    assert text_of(source) == "T:a|:b|"
    assert "1 row with an empty field" in account(source) and "1 row left out as bad" in account(source)
    assert text_of(QA(**way, template="{title}:{body}=", answer="n", on_error="skip"), seq_len=9) == "T:a=1|:b=2|"
    for on_error in ("error", "skip"):
        with pytest.raises(DataError, match='no column "titel"'):
            module(Text(**way, template="{titel}:{body}{n}", on_error=on_error))


def test_a_field_may_be_absent_from_a_whole_part_of_a_file(monkeypatch):
    monkeypatch.setattr(file_input, "PART_BYTES", 100)
    path = jsonl("a.jsonl", [{"body": "b"}] * 30 + [{"title": "T", "body": "b"}])
    assert text_of(Text(path, template="{title}{body}")) == "b|" * 30 + "Tb|"
    with pytest.raises(DataError, match='line 1: there is no column "titel"'):
        module(Text(path, template="{titel}{body}"))


BAD = {
    "a.jsonl": b'{"text": "a"}\n{"text": "b\n{"text": "c"}\n{"text": "\xe9"}\n{"text": "d"}\n[]\n{"text": "e"}\n',
    "a.json": b'[{"text": "a"},\n{"text": null},\n{"text": "c"},\n{},\n{"text": "d"},\n[],\n{"text": "e"}]',
    "a.csv": b'text,n\na,1\nb\nc,1\n\xe9,1\nd,1\n"stray,1\ne,1\n',
}


@pytest.mark.parametrize("name", BAD)
def test_bad_rows_are_skipped_on_request_and_listed(name, capsys):
    first = FORMATS[name[2:]]
    with pytest.raises(DataError, match='on_error="skip"'):
        module(Text(write(name, BAD[name])))
    source = Text(name, on_error="skip")
    assert text_of(source) == "a|c|d|e|" and places(source) == [first, first + 2, first + 4, first + 6]
    main(["inspect", "data=text", f"data.source.path={name}", "data.source.on_error=skip", "data.seq_len=1"])
    listed = re.findall(rf"^    {name}, line (\d):", capsys.readouterr().out, re.MULTILINE)
    assert listed == [str(first + offset) for offset in (1, 3, 5)]


def test_a_skipped_row_keeps_its_line_in_a_file_of_parts(monkeypatch):
    monkeypatch.setattr(file_input, "PART_BYTES", 100)
    monkeypatch.setattr(text, "RECORD_BYTES", 200)
    monkeypatch.setattr(text, "READ_BYTES", 64)
    source = Text(
        jsonl("a.jsonl", ({"text": {20: None, 30: "x" * 999}.get(i, "a")} for i in range(1, 41))), on_error="skip"
    )
    assert places(source) == [i for i in range(1, 41) if i not in (20, 30)]
    assert re.findall(r"line (\d+)", account(source)) == ["20", "30"]


@pytest.mark.parametrize(("part_bytes", "bundle_above"), [(1 << 27, 1000), (1 << 20, 1000), (1 << 27, 1)])
@pytest.mark.parametrize("kind", [Text, Chars])
def test_a_bad_file_is_left_out_whole_however_late_it_fails(kind, part_bytes, bundle_above, monkeypatch):
    monkeypatch.setattr(file_input, "PART_BYTES", part_bytes)
    monkeypatch.setattr(inputs, "SHARE_ABOVE", bundle_above)
    for name in "adef":
        write(f"data/{name}.txt", name * 2)
    write("data/b.txt", b"bad words\n" * 300_000 + b"\xe9.")
    write("data/c.txt.gz", gzip.compress(b"cut short\n" * 300_000)[:-9])
    source = kind("data", on_error="skip", **({"alphabet": "corpus"} if kind is Chars else {}))
    for _ in range(2):  # the second time, the bundle is copied around a new file
        data = module(source, seq_len=1)
        (member,) = data.feed.data.members.values()
        assert (
            data.decode(member.train.tokens.read(0, member.train.tokens.size)).replace("<|endoftext|>", "")[:8]
            == "aaddeeff"
        )
        assert re.search(
            "2 files left out as bad\n.*b.txt, line 300001.*\n.*c.txt.gz is not a whole", str(data.summary())
        )
        write("data/g.txt", "aa")


def test_more_than_half_bad_is_an_error_still():
    with pytest.raises(DataError, match='2 of 3 rows are bad.*a.jsonl, line 2: there is no column "text"'):
        module(Text(jsonl("a.jsonl", [{"text": "a"}, {}, {}]), on_error="skip"))
    paths = [write(f"{number}.txt", content) for number, content in enumerate([b"good", b"\xe9.", b"\xe9!"])]
    with pytest.raises(DataError, match="2 of 3 files are bad.*Set encoding"):
        module(Text(paths, on_error="skip"))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("part_bytes", [9, 1 << 27])
def test_a_document_of_plain_text_may_be_a_line_or_a_paragraph(line_end, part_bytes, monkeypatch):
    monkeypatch.setattr(file_input, "PART_BYTES", part_bytes)
    path = write("a.txt", "\ufeffa\n b\n\n \nc<|endoftext|>d\n\ne".replace("\n", line_end))
    by_line, by_paragraph = Text(path, document="line"), Text(path, document="paragraph")
    assert (text_of(by_line), places(by_line)) == ("a| b|c|d|e|", [1, 2, 5, 5, 7])
    assert (text_of(by_paragraph), places(by_paragraph)) == ("a\n b|c|d|e|", [1, 5, 5, 7])
    assert text_of(Text(write("b.txt", b"a\n\xe9\nb"), document="line", on_error="skip"), seq_len=1) == "a|b|"


@pytest.mark.parametrize(
    ("name", "change"),
    [("a.jsonl", {"filters": [["n", "<", 3]]}), ("a.jsonl", {"template": "{text}!"}), ("a.txt", {"document": "line"})],
)
def test_a_resume_names_the_option_that_changed(name, change):
    jsonl("a.jsonl", ({"text": "abcd", "n": n} for n in range(5)))
    write("a.txt", "abcd\n" * 5)
    for before, after in ((Text(name), Text(name, **change)), (Text(name, **change), Text(name))):
        with pytest.raises(ResumeError, match=f"{next(iter(change))} was"):
            module(after).load_state_dict(module(before).state_dict())


def test_a_data_set_that_differs_only_in_a_filtered_column_is_encoded_anew():
    for scores, expected in (([1, 0], "aaaa|"), ([0, 1], "bbbb|")):
        rows = datasets.Dataset.from_dict({"text": ["aaaa", "bbbb"], "score": scores})
        assert text_of(Text(dataset=rows, filters=[["score", "==", 1]])) == expected


def test_the_options_work_as_overrides():
    jsonl("data/a.jsonl", ({"text": "abcd", "n": n, "lang": "en"} for n in range(5)))
    jsonl("data/b.jsonl", [{"text": "other"}])
    overrides = ["source.filters=[[n,'>=',3],[lang,in,[en,de]]]", "source.exclude=b.*", "source.allowed_special=[]"]
    data = LMDataModule.from_config({"source": {"backend": "text", "path": "data"}, "val_fraction": 0}, overrides)
    assert data.summary().splits[0].documents == 2


def test_lines_under_the_name_json_are_skipped_one_by_one():
    assert text_of(Text(write("a.json.gz", gzip.compress(BAD["a.jsonl"])), on_error="skip")) == "a|c|d|e|"


def test_empty_text_is_null_only_in_csv():
    rows = [{"text": "aaaa", "note": ""}, {"text": "bbbb", "note": "y"}]
    for format, expected in (("jsonl", "aaaa|bbbb|"), ("csv", "bbbb|")):
        assert text_of(Text(**saved(rows, format), filters=[["note", "!=", "x"]])) == expected
        assert text_of(Text(**saved(rows, format), filters=[["note", "==", ""]])) == "aaaa|"


def test_text_that_arrow_stores_as_views_is_filtered_too():
    table = pa.table({"text": pa.array(["aaaa", "bbbb"], pa.string_view()), "n": [0, 1]})
    with pa.ipc.new_file("a.arrow", table.schema) as file:
        file.write(table)
    assert text_of(Text("a.arrow", filters=[["n", "==", 1]])) == "bbbb|"
