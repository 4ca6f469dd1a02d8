import random

import pytest
import tokenizers

from lm_datamodule import Chars, ConfigError, DataError, Text
from lm_datamodule.reading import file_input
from tests.support import GPT2_EOS, PROSE, jsonl, module, split_ids, text_of, write


def test_a_bom_and_windows_line_ends_change_nothing():
    assert text_of(Text(write("a.txt", "\ufeffa\r\n\r\nb\r\n"))) == "a\n\nb\n|"


def test_the_marker_ends_a_document_in_plain_text_only():
    path = write("a.txt", "<|endoftext|>a<|endoftext|><|endoftext|>b<sep><|endoftext|>\n")
    assert text_of(Text(path)) == "a|b<sep>|"
    assert text_of(Text(write("b.txt", "a<|endoftext|>b"), append_eos=False)) == "a|b"
    assert split_ids(Text(jsonl("a.jsonl", [{"text": "<|endoftext|>"}])), tokenizer="gpt2") == [
        *[27, 91, 437, 1659, 5239, 91, 29],
        GPT2_EOS,
    ]


def test_undecodable_bytes_name_the_line_and_the_option():
    with pytest.raises(DataError, match="a.txt, line 300001: byte 0xe9 is not valid utf-8. Set encoding"):
        module(Text(write("a.txt", b"line\n" * 300_000 + b"caf\xe9 x")))
    with pytest.raises(DataError, match='b.txt is not valid utf-8. Set encoding="utf-16-le"'):
        module(Text(write("b.txt", "hello".encode("utf-16-le"))))


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(file_input, "PART_BYTES", 400_000)


def shuffled_prose(copies):
    lines = PROSE.split("\n") * copies
    random.Random(0).shuffle(lines)
    return "\n".join(lines)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_large_file_in_parts_gets_the_ids_that_it_would_whole(small_parts, encoded, line_end):
    whole = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")
    prose = shuffled_prose(5)
    documents = [prose[:1_500_000], *(prose[at : at + 9000] for at in range(1_500_000, len(prose), 9000))]
    path = write("a.txt", "<|endoftext|>".join(documents).replace("\n", line_end))
    expected = [i for found in whole.encode_batch(documents) for i in [*found.ids, GPT2_EOS]]
    assert split_ids(Text(path), tokenizer="gpt2") == expected and len(encoded) > 4
    place = module(Text(path), tokenizer="gpt2").feed.data.splits("train")[0].indexed_corpus.place(len(documents) - 1)
    assert (place.document, place.line) == (len(documents), 1 + "".join(documents[:-1]).count("\n"))
    assert split_ids(Chars(path, alphabet="bytes")) == list("<|endoftext|>".join(documents).encode())


def test_rows_in_parts_keep_their_order_and_lines(small_parts):
    texts = [f"row {i} " + "x " * (500_000 if i == 9000 else 20) for i in range(30_000)]
    assert text_of(Text(jsonl("a.jsonl", ({"text": text} for text in texts)))) == "|".join(texts) + "|"
    with pytest.raises(DataError, match="b.jsonl, line 30001:"):
        module(Text(jsonl("b.jsonl", ({"text": text} for text in [*texts, None]))))


@pytest.mark.parametrize("letter", ["a", " "])
def test_millions_of_characters_with_no_gap_are_refused_by_their_line(letter):
    long = letter * (10 << 20)
    with pytest.raises(DataError, match="a.txt, line 1: there is no gap between words"):
        module(Text(write("a.txt", long)))
    jsonl("a.jsonl", [{"text": "one"}, {"text": long}, {"text": "two"}])
    with pytest.raises(DataError, match="a.jsonl, line 2: there is no gap between words"):
        module(Text("a.jsonl"))
    assert text_of(Text("a.jsonl", on_error="skip")) == "one|two|"


def test_a_bad_eos_token_is_refused_before_anything_is_encoded(cache_dir):
    with pytest.raises(ConfigError, match="eos_token=.*is not one token"):
        module(Text(write("a.txt", "some text"), append_eos=False), eos_token="no token").prepare_data()
    assert not any(b"a.txt" in path.read_bytes() for path in cache_dir.glob("entries/*.json"))
