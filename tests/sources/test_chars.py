import pytest

from lm_datamodule import Chars, ConfigError, DataError
from tests.support import module, rows, split_ids, write


def test_ascii_ids_are_code_points_and_files_are_joined_bare():
    source = Chars([write("b.txt", "\ufeffHi\r\n"), write("empty.txt", ""), write("a.txt", "yo")])
    assert split_ids(source) == [72, 105, 10, 121, 111]
    assert (module(source).vocab_size, module(source).pad_id, module(source).eos_id) == (128, 0, None)


@pytest.mark.parametrize("char", ["é", "\0"])
def test_ascii_says_where_it_fails_and_what_would_work(char):
    text = "some text\n" * 200_000 + f"caf{char}"
    with pytest.raises(DataError, match='a.txt, line 200001, column 4: .*alphabet="bytes"'):
        module(Chars(write("a.txt", text)))
    assert split_ids(Chars("a.txt", alphabet="bytes")) == list(text.encode())


def test_the_corpus_alphabet_is_sorted_and_covers_all_splits():
    source = Chars(write("a.txt", "banana"), val_path=write("b.txt", "né😀"), alphabet="corpus")
    assert split_ids(source) == [1, 0, 2, 0, 2, 0] and split_ids(source, "val") == [2, 3, 4]
    data = module(source)
    assert data.vocab_size == 5 and data.decode(data.encode("😀ban")) == "😀ban"


@pytest.mark.parametrize("size", [255, 256, 257, 1000])
def test_an_explicit_alphabet_gives_each_character_its_place(size):
    characters = "".join(map(chr, range(31 + size, 31, -1)))
    assert split_ids(Chars(write("a.txt", characters), characters=characters)) == list(range(size))
    with pytest.raises(DataError, match="line 1, column 2"):
        module(Chars(write("b.txt", " \t"), characters=characters))
    with pytest.raises(ConfigError, match="once"):
        Chars("a.txt", characters="aa")


def test_a_stride_of_one_more_gives_disjoint_crops():
    data = module(Chars(write("a.txt", "abcdefghijklm")), seq_len=3, stride=4)
    batches = list(data.train_dataloader())
    assert [data.decode(row) for row in rows(batches)] == ["abc", "efg", "ijk"]
    assert [data.decode(row) for row in rows(batches, "targets")] == ["bcd", "fgh", "jkl"]
