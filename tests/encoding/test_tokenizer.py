"""These import neither Lightning nor transformers, so that they also run beside tokenizers 1.x."""

import base64
import itertools
import json
import multiprocessing
import random
import shutil
import threading
from pathlib import Path

import pytest
import tiktoken
import tiktoken.load
import tokenizers
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str

from lm_datamodule import ConfigError
from lm_datamodule.cache.store import Cache
from lm_datamodule.encoding import long_texts
from lm_datamodule.encoding.definition import define
from lm_datamodule.encoding.tokenizer import Tokenizer
from tests.support import PROSE, SMOL, write

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"


def load(tokenizer, eos_token=None):
    return Tokenizer(define(tokenizer, Cache()), eos_token, Cache())


def reference(repo):
    found = tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    found = found.compile() if hasattr(found, "compile") else found
    return lambda text: found.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def gpt2_encoding():
    files = [hf_hub_download(GPT2, name) for name in ("merges.txt", "vocab.json")]
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(*files)
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )


def samples():
    rng = random.Random(0)
    blocks = [(32, 127)] * 6 + [
        (0, 32),
        (0xA0, 0x250),
        (0x300, 0x370),
        (0x400, 0x500),
        (0x4E00, 0x9000),
        (0x1F600, 0x1F650),
    ]
    noise = ["".join(chr(rng.randrange(*rng.choice(blocks))) for _ in range(rng.randint(0, 60))) for _ in range(1500)]
    return noise + PROSE[:100_000].split("\n\n")


def encode_each(tokenizer, texts):
    ids, edges = tokenizer.encode_all(texts)
    return [ids[low:high].tolist() for low, high in itertools.pairwise(edges)]


@pytest.mark.parametrize("repo", [GPT2, SMOL, BERT, T5])
def test_ids_equal_those_of_tokenizers(repo):
    assert encode_each(load(repo), samples()) == list(map(reference(repo), samples()))


def test_smollm2s_quicker_split_agrees_on_every_kind_of_space_and_digit():
    codes = [*range(0x3100), 0x11DE0, 0x16FF4]
    texts = [f"a  {char}{char} .{char}'s {char}1" for char in map(chr, codes)]
    assert encode_each(load(SMOL), texts) == list(map(reference(SMOL), texts))


def test_every_way_to_name_gpt2_gives_tiktokens_ids(gpt2_encoding):
    path = hf_hub_download(GPT2, "tokenizer.json")
    write("folder/tokenizer.json", b"\xef\xbb\xbf" + Path(path).read_bytes())
    expected = [gpt2_encoding.encode_ordinary(text) for text in [*samples(), "<|endoftext|>"]]
    found = [load(name) for name in ("gpt2", GPT2, path, "folder", tokenizers.Tokenizer.from_file(path), gpt2_encoding)]
    for tokenizer in found:
        assert encode_each(tokenizer, [*samples(), "<|endoftext|>"]) == expected
        assert (tokenizer.size, tokenizer.eos_id, tokenizer.bos) == (50257, 50256, [])
        assert tokenizer.decode([*tokenizer.encode("naïve 😀"), 50256]) == "naïve 😀<|endoftext|>"
    assert len({(tokenizer.id_hash, tokenizer.behaviour) for tokenizer in found}) == 1


def test_a_tiktoken_name_is_asked_of_tiktoken_once(gpt2_encoding, monkeypatch):
    asked = []
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: asked.append(name) or gpt2_encoding)
    assert [load("r50k_base").encode("Hello") for _ in range(2)] == [[15496]] * 2 and asked == ["r50k_base"]


@pytest.mark.parametrize("repo", [GPT2, BERT])
def test_stored_truncation_and_padding_never_apply(repo):
    spec = json.loads(Path(hf_hub_download(repo, "tokenizer.json")).read_bytes())
    spec["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    assert load(write("t.json", json.dumps(spec))).encode(PROSE[:99]) == reference(repo)(PROSE[:99])


@pytest.mark.parametrize(("repo", "token"), [(SMOL, "<|im_end|>"), (BERT, "[SEP]"), (T5, "</s>")])
def test_special_tokens_come_only_from_marked_text(repo, token):
    tokenizer, text = load(repo), f"one {token} two"
    special = tokenizer.token_id(token, "token")
    assert special not in tokenizer.encode(text)
    marked = tokenizer.encode_all([tokenizer.mark(text) + " " + text], marked=True)[0].tolist()
    assert marked == reference(repo)(text) + tokenizer.encode(" " + text) and marked.count(special) == 1


def test_eos_and_bos_are_the_tokenizers_own():
    assert (load(SMOL).eos_id, load(SMOL).bos, load(T5).eos_id, load(BERT).bos) == (2, [], 1, [101])
    assert load(SMOL, "<|endoftext|>").eos_id == 0 and load(BERT, "[SEP]").eos_id == 102
    for repo in (BERT, "FacebookAI/roberta-base"):
        with pytest.raises(ConfigError, match="Set eos_token"):
            load(repo).require_eos()


def test_a_named_token_is_never_half_a_character():
    gpt2 = load("gpt2")
    assert [gpt2.decode([gpt2.token_id(name, "token")]) for name in ("§", "\n", "Ċ")] == ["§", "\n", "\n"]
    with pytest.raises(ConfigError, match="not one token"):
        gpt2.token_id("¤", "token")


def test_ids_above_65535_survive():
    ranks = {bytes([i]): i for i in range(256)} | {b"ab": 256}
    wide = tiktoken.Encoding("wide", pat_str=r"\w+|\W", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 70_000})
    assert (load(wide).size, load(wide).dtype.__name__, load(wide).eos_id) == (70_001, "uint32", 70_000)


def test_a_million_spaces_do_not_crash(gpt2_encoding):
    for tokenizer in ("gpt2", gpt2_encoding):
        assert load(tokenizer).encode(" " * 1_000_000 + "a") == [220] * 999_999 + [257]


@pytest.mark.parametrize("repo", [GPT2, SMOL, BERT, T5, "prefix space"])
def test_a_text_in_pieces_gets_the_ids_that_it_would_whole(repo, monkeypatch):
    if repo == "prefix space":
        spec = json.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes())
        spec["pre_tokenizer"]["add_prefix_space"] = True
        repo = write("t.json", json.dumps(spec))
    texts = [PROSE[:60_000], "", "".join(samples()[:1500]), "你好，世界。" * 3000, "x" * 5000]
    whole = encode_each(load(repo), texts)
    monkeypatch.setattr(long_texts, "SLICE_CHARS", 1000)
    assert load(repo).cut(texts[0], 1000) is not None
    assert encode_each(load(repo), texts) == whole


def test_settings_come_from_the_files_beside_it():
    shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), "tokenizer.json")
    assert load("tokenizer.json").eos_id == 0
    write("tokenizer_config.json", json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    write("chat_template.jinja", "mine")
    assert load("tokenizer.json").eos_id == 2 and load(".").settings["chat_template"] == "mine"


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [("./nowhere", "no tokenizer.json"), ("bad.json", "not a tokenizer.json"), (7, "must be a name")],
)
def test_a_bad_tokenizer_is_named(tokenizer, message):
    write("bad.json", base64.b64encode(b"junk"))
    with pytest.raises(ConfigError, match=message):
        load(tokenizer).encode("a")


def test_threads_may_all_be_the_first_to_use_a_tokenizer():
    tokenizer, results = load(SMOL), {}
    uses = {
        "marked": lambda: tokenizer.encode_all(["<|im_end|>"], allowed=("<|im_end|>",))[0].tolist(),
        "size": lambda: tokenizer.size,
        "eos": lambda: tokenizer.eos_id,
        "text": lambda: tokenizer.decode([2]),
    }
    threads = [threading.Thread(target=lambda own=own: results.update({own: uses[own]()}), daemon=True) for own in uses]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert results == {"marked": [2], "size": 49152, "eos": 2, "text": "<|im_end|>"}


def test_a_child_can_decode_though_it_was_forked_while_a_thread_had_the_tokenizer():
    tokenizer, has_it, may_end = load(SMOL), threading.Event(), threading.Event()
    tokenizer.decode([2])

    def slow_ids():
        has_it.set()
        may_end.wait(30)
        yield 2

    class Ids(list):
        __iter__ = staticmethod(slow_ids)

    threading.Thread(target=tokenizer.decode, args=(Ids([2]),), daemon=True).start()
    assert has_it.wait(10)
    (child := multiprocessing.get_context("fork").Process(target=tokenizer.decode, args=([2],), daemon=True)).start()
    may_end.set()
    child.join(10)
    assert child.exitcode == 0
