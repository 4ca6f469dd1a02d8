import os
import socket

import pytest

from lm_datamodule import ConfigError, DataError, Text
from tests.support import jsonl, module, text_of, write


def test_a_folder_is_read_recursively_in_natural_order_without_hidden_files():
    for name in ("doc_10.txt", "doc_2.md", "sub/doc_1", ".hidden", ".git/config"):
        write(f"data[1]/{name}", name)
    os.symlink("..", "data[1]/sub/loop")
    assert text_of(Text("data[1]")) == "doc_2.md|doc_10.txt|sub/doc_1|"
    write("data1/other.txt", "other")
    assert text_of(Text("data[1]/*.txt")) == "doc_10.txt|"


def test_a_glob_is_sorted_and_a_list_is_not():
    for name in ("b_10", "b_9", "a"):
        write(f"data/{name}.txt", name)
    assert text_of(Text("data/b*.txt")) == "b_9|b_10|"
    assert text_of(Text(["**/b_10.txt", "data/a.txt"])) == "b_10|a|"


def test_a_cache_inside_the_folder_is_not_data():
    write("data/a.txt", "a")
    assert [text_of(Text("data"), cache_dir="data/cache") for _ in range(2)] == ["a|", "a|"]
    assert text_of(Text("data/*.txt"), cache_dir=".") == "a|"


def test_a_readme_beside_tables_is_pointed_out():
    jsonl("data/a.jsonl", [{"text": "a"}])
    write("data/README.md", "r")
    with pytest.warns(UserWarning, match="read as plain text, such as .*README.md"):
        assert text_of(Text("data")) == "r|a|"


def test_missing_files_are_errors():
    with pytest.raises(DataError, match="path='nothing.txt' gives no files"):
        module(Text("nothing.txt"))
    write("data/a.txt", "a")
    os.symlink("gone", "data/b.txt")
    with pytest.raises(DataError, match="b.txt cannot be read"):
        module(Text("data"))
    os.mkfifo("pipe.txt")
    with pytest.raises(DataError, match="pipe.txt is a pipe"):
        module(Text("pipe.txt"))


def test_a_file_in_two_splits_is_an_error():
    with pytest.raises(ConfigError, match="b.txt is in both path and val_path"):
        module(Text([write("a.txt", "a"), write("b.txt", "b")], val_path="./b.txt"))


@pytest.mark.parametrize("names", [("x_train_0", "x_train_1", "x_val_0"), ("train/a", "train/b", "valid/a")])
def test_a_folder_laid_out_by_split_is_refused_with_the_paths_to_write(names):
    for name, content in zip(names, "abc"):
        write(f"data/{name}.txt", content * 2)
    with pytest.raises(ConfigError, match="several splits") as caught:
        module(Text("data"))
    fixed = eval("Text(" + str(caught.value).split("Write ")[1].split(". To use")[0] + ")")
    assert (text_of(fixed), text_of(fixed, "val")) == ("aa|bb|", "cc|")
    assert text_of(Text(["data"])) == "aa|bb|cc|"


def test_a_few_files_named_like_splits_are_just_files():
    for name in ("train", "test", "a", "b", "c"):
        write(f"data/{name}.txt", "x")
    assert text_of(Text("data")) == "x|" * 5


def test_local_files_contact_no_server(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    assert text_of(Text([write("a.csv", "text\na"), jsonl("b.jsonl", [{"text": "b"}])])) == "a|b|"
