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


def test_local_files_contact_no_server(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    assert text_of(Text([write("a.csv", "text\na"), jsonl("b.jsonl", [{"text": "b"}])])) == "a|b|"


def test_a_glob_takes_braces_unless_they_are_in_a_name():
    for name in ("a.py", "b.md", "c.rs", "sub/d.py"):
        write(f"repo/{name}", name)
    assert text_of(Text("repo/**/*.{py,md}")) == "a.py|b.md|sub/d.py|"
    assert text_of(Text(write("{a,b}.txt", "as named"))) == "as named|"


@pytest.mark.parametrize(
    ("exclude", "kept"),
    [
        ("*.md", "a.py|docs/c.py|sub/docs/d.py|"),
        (["docs/"], "a.py|b.md|"),
        (["/docs", "./b.md"], "a.py|sub/docs/d.py|"),
        (["*.{py,md}", "!d.py"], "sub/docs/d.py|"),
        (["*", "!*/", "!*.py"], "a.py|docs/c.py|sub/docs/d.py|"),
    ],
)
def test_exclude_takes_the_patterns_of_gitignore(exclude, kept):
    for name in ("a.py", "b.md", "docs/c.py", "sub/docs/d.py"):
        write(f"repo/{name}", name)
    for path in ("repo", ["repo"], "repo/**/*.*"):
        assert text_of(Text(path, exclude=exclude)) == kept
    assert "left out by exclude" in str(module(Text("repo", exclude=exclude)).summary())


def test_exclude_comes_before_any_look_at_a_file():
    write("data/a.txt", "a")
    os.symlink("gone", "data/b.txt")
    assert text_of(Text("data", exclude="b.txt")) == "a|"
    with pytest.raises(DataError, match="exclude leaves no file"):
        module(Text("data", exclude="*.txt"))
    with pytest.warns(UserWarning, match="exclude matches no file"):
        module(Text("data/a*", exclude="data/a.txt"), seq_len=1)
