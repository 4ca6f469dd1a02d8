import struct
from pathlib import Path

import numpy as np
import pytest

from lm_datamodule import ConfigError, DataError, Shards
from tests.support import llmc, megatron, module, rows, split_ids, write

IDS = [5, 6, 7, 8, 9, 10]


def document_ids(source):
    return rows(module(source, seq_len=5, isolate_documents=True).train_dataloader(), "document_ids")


def test_both_llmc_formats():
    assert split_ids(Shards([llmc("a.bin", IDS), llmc("b.bin", [70_000, 1], "<u4")])) == [*IDS, 70_000, 1]


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "<i4", "<i8", "<u8"])
def test_numpy_files(dtype):
    np.save("a.npy", np.array(IDS, dtype).reshape(2, 3))
    assert rows(module(Shards("a.npy"), seq_len=5).train_dataloader(), "targets") == [IDS[1:]]


@pytest.mark.parametrize("name", ["nanogpt.bin", "olmo.npy", "bare.ds", "tokens.u16"])
def test_headerless_files_need_a_dtype(name):
    write(name, np.array(IDS, "<u2").tobytes())
    assert split_ids(Shards(name, dtype="uint16")) == split_ids(Shards(name, dtype=np.uint16)) == IDS
    with pytest.raises(DataError, match=f"{name} has no known header.*set dtype"):
        module(Shards(name))


@pytest.mark.parametrize(("dtype", "code"), [("u1", 1), ("i1", 2), ("<i2", 3), ("<i4", 4), ("<i8", 5), ("<u2", 8)])
def test_megatron_with_its_documents(dtype, code):
    megatron("data/web", [[[5], [6, 7]], [], [[8]], [[9, 10]]], dtype, code)
    for path in ("data", "data/web", "data/web.idx", "data/web.bin"):
        assert split_ids(Shards(path)) == IDS
    assert document_ids(Shards("data")) == [[0, 0, 0, 1, 2]]
    assert split_ids(Shards("data", max_documents=2)) == IDS[:4]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_datatrove_with_its_documents(dtype):
    write("data/a.ds", np.array(IDS, dtype).tobytes())
    write("data/a.ds.index", np.array([2, 6], "<u8").tobytes())
    write("data/a.ds.metadata", "gpt2|2\n6\n6 T")
    assert split_ids(Shards("data")) == IDS and document_ids(Shards("data")) == [[0, 0, 1, 1, 1]]


def test_one_id_per_line_with_a_file_as_a_document():
    write("docs/doc_10.txt", "\ufeff9\r\n\r\n 10 \r\n")
    write("docs/doc_2.txt", "5\n6\n7\n8")
    assert split_ids(Shards("docs")) == IDS and document_ids(Shards("docs")) == [[0, 0, 0, 0, 1]]


def test_other_files_in_a_folder_are_left_out_with_a_word():
    write("data/a.bin", np.array(IDS, "<u2").tobytes())
    write("data/stats.pkl", b"not loaded")
    with pytest.warns(UserWarning, match="stats.pkl"):
        assert split_ids(Shards("data", dtype="uint16")) == IDS


def header(*numbers):
    return struct.pack("<3i", *numbers).ljust(1024, b"\0")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", header(20240521, 1, 1) + b"xx", "a.bin has no known header .*20240521"),
        ("a.bin", header(20240520, 2, 1) + b"xx", "a.bin has llm.c version 2, not 1"),
        ("a.bin", header(20240520, 1, 2) + b"xx", "a.bin has 1,026 bytes, but 2 tokens of uint16 take 1,028"),
        ("a.bin", header(20240520, 1, 1) + b"xxxx", "a.bin has 1,028 bytes"),
        ("a.bin", header(20240522, 1, 0), "llm.c evaluation file"),
        ("a.bin", header(20240326, 3, 0), "llm.c model file"),
        ("a.bin", header(20240527, 1, 0), "llm.c state file"),
        ("a.bin", header(20240328, 2, 0), "llm.c tokenizer file"),
        ("a.bin.gz", b"xx", "compressed"),
        ("a.txt", "1\n2\nthree\n", "a.txt, line 3: 'three' is not an id"),
        ("a.txt", "1\n-2\n", "a.txt, line 2: '-2' is not an id"),
        ("a.txt", "1 2\n", "a.txt, line 1: '1 2' is not an id"),
        ("a.txt", "1\n100\n", "a.txt, line 2: '100' is not an id from 0 to 99"),
    ],
)
def test_a_bad_file_is_named(name, content, message):
    with pytest.raises(DataError, match=message):
        module(Shards(write(name, content), vocab_size=100))


def test_a_file_must_agree_with_its_index_and_its_dtype():
    path = Path(megatron("a", [[IDS]]))
    with pytest.raises(DataError, match="holds uint16, not uint32"):
        module(Shards(path, dtype="uint32"))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DataError, match="a.bin has 10 bytes"):
        module(Shards(path))
    np.save("f.npy", np.zeros(9))
    with pytest.raises(DataError, match="float64"):
        module(Shards("f.npy"))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("dtype", "bad"), [("<u2", 100), ("<i4", -1)])
def test_an_id_outside_the_vocabulary_names_its_file(workers, dtype, bad):
    np.save("a.npy", np.array(IDS, dtype))
    np.save("b.npy", np.array([1, bad, 3], dtype))
    with pytest.raises(DataError, match=f"^[^ ]*b.npy, token 2: id {bad} is outside the vocabulary"):
        list(module(Shards("*.npy", vocab_size=100), num_workers=workers).train_dataloader())


def test_shards_never_guess_their_vocabulary():
    data = module(Shards(llmc("a.bin", IDS)))
    for ask in (lambda: data.vocab_size, lambda: data.eos_id, lambda: data.pad_id, lambda: data.decode([1])):
        with pytest.raises(ConfigError, match="Token files do not say"):
            ask()
    assert module(Shards("a.bin", vocab_size=11, eos_id=10)).eos_id == 10
    assert module(Shards("a.bin"), tokenizer="gpt2").vocab_size == 50257


@pytest.mark.filterwarnings("error")
def test_a_datatrove_loss_mask_is_refused_unless_it_keeps_every_token():
    write("shards/a.ds", np.arange(6, dtype="<u2").tobytes())
    write("shards/a.ds.index", np.array([6], "<u8").tobytes())
    write("shards/a.ds.loss", b"\1" * 6)
    assert split_ids(Shards("shards")) == list(range(6))
    write("shards/a.ds.loss", b"\0\0" + b"\1" * 4)
    for path in ("shards", ["shards/a.ds"]):
        with pytest.raises(DataError, match="a.ds.loss is a loss mask"):
            split_ids(Shards(path))


def test_a_megatron_stem_may_have_a_dot():
    megatron("pile_0.87_deduped_text_document", [[IDS]])
    assert split_ids(Shards("pile_0.87_deduped_text_document")) == IDS


@pytest.mark.parametrize("given", ["uint16", "uint32", "int32", "uint64"])
@pytest.mark.parametrize(
    ("stored", "limit"), [("uint16", 50_257), ("uint32", 50_257), ("uint32", 262_144), ("uint64", 50_257)]
)
def test_ids_of_another_width_are_refused_with_the_right_one(stored, limit, given):
    ids = np.random.default_rng(0).zipf(1.1, 4000) % limit
    write("a.bin", ids.astype(stored).tobytes())
    if np.dtype(given).itemsize != np.dtype(stored).itemsize:
        with pytest.raises(DataError, match=f'a.bin seems to hold .*dtype="{stored}"'):
            module(Shards("a.bin", dtype=given))
    else:
        assert split_ids(Shards("a.bin", dtype=given)) == ids.tolist()


@pytest.mark.parametrize("ids", [[0] * 99, [1, 0] * 50, [n % 4 for n in range(99)], [n * n % 13 for n in range(999)]])
def test_small_ids_are_not_taken_for_halves(ids):
    assert split_ids(Shards(write("a.bin", np.array(ids, "<u2").tobytes()), dtype="uint16")) == ids


@pytest.mark.parametrize(("name", "dtype"), [("a.jsonl", None), ("a.jsonl", "uint16"), ("a", None)])
def test_text_is_sent_to_the_source_that_reads_it(name, dtype):
    with pytest.raises(DataError, match="Read it with Text") as caught:
        module(Shards(write(name, '{"text": "hi!"}\n' * 8), dtype=dtype))
    assert "dtype" not in str(caught.value)
