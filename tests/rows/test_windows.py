import itertools
import random

import numpy as np
import pytest

from lm_datamodule import ConfigError, Shards, Text
from tests.support import GPT2_EOS, PROSE, counting, jsonl, llmc, megatron, module, rows, spelt, split_ids, write


def textbook(ids, seq_len, stride):
    starts = range(0, len(ids) - seq_len, stride)
    return [ids[i : i + seq_len] for i in starts], [ids[i + 1 : i + seq_len + 1] for i in starts]


def windows(data):
    batches = list(data.train_dataloader())
    return rows(batches), rows(batches, "targets")


@pytest.mark.parametrize("seed", range(25))
def test_windows_equal_the_textbook_loop_across_files_of_any_size_and_dtype(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 2, 7, 40, 300]) for _ in range(rng.choice([1, 5, 120]))] + [40]
    edges = [0, *itertools.accumulate(sizes)]
    for i, (low, high) in enumerate(itertools.pairwise(edges)):
        llmc(f"shards/part_{i}.bin", range(low, high), rng.choice(["<u2", "<u4"]) if seed % 3 == 0 else "<u2")
    seq_len, stride = rng.randint(1, 33), rng.choice([1, 3, 16, 50])
    assert windows(module(Shards("shards"), seq_len=seq_len, stride=stride)) == textbook(
        list(range(edges[-1])), seq_len, stride
    )


def test_windows_skip_held_out_documents():
    source = Text(jsonl("a.jsonl", ({"text": f"d{i}"} for i in range(3000))))
    ids = split_ids(source, val_fraction=0.3)
    assert windows(module(source, val_fraction=0.3, seq_len=19, stride=5)) == textbook(ids, 19, 5)


def test_text_without_eos_gives_the_windows_of_its_bpe_ids():
    data = module(Text(write("a.txt", PROSE[:5000]), append_eos=False), tokenizer="gpt2", seq_len=16, stride=3)
    assert windows(data) == textbook(data.encode(PROSE[:5000]), 16, 3)
    assert data.encode("Hello world") == [15496, 995] and data.eos_id == GPT2_EOS and data.vocab_size == 50257


def test_an_epoch_is_each_row_once_in_a_new_order():
    data = module(counting(401), shuffle=True, batch_size=10)
    first, second = ([row[0] for row in rows(data.train_dataloader())] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(0, 400, 4)) and first != second != sorted(first)


def test_too_few_rows_names_sizes_that_fit():
    with pytest.raises(ConfigError, match="give 6 rows.*Use batch_size=6 or seq_len=12"):
        len(module(counting(100), seq_len=16, batch_size=8).train_dataloader())
    assert len(module(counting(100), seq_len=12, batch_size=8).train_dataloader()) == 1


def test_isolated_windows_written_out():
    data = module(
        Text(jsonl("a.jsonl", [{"text": "ab"}, {"text": "c"}, {"text": "defgh"}])), seq_len=5, isolate_documents=True
    )
    batches = list(data.train_dataloader())
    assert [spelt(row) for row in rows(batches)] == ["ab|c|", "defgh"]
    assert [spelt(row) for row in rows(batches, "targets")] == ["b|.|.", "efgh|"]
    assert rows(batches, "position_ids") == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4]]
    assert rows(batches, "document_ids") == [[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]


@pytest.mark.parametrize("known_by", ["index", "eos_id", "bos_id", "files"])
def test_isolation_matches_a_slow_reference(known_by):
    rng = random.Random(1)
    documents = [[rng.randint(1, 99) for _ in range(rng.randint(0, 12))] for _ in range(200)]
    documents = [[0, *d] if known_by == "bos_id" else [*d, 0] for d in documents]
    ids = [i for document in documents for i in document]
    if known_by == "index":
        source = Shards([megatron("a", [[d] for d in documents[:77]]), megatron("b", [[d] for d in documents[77:]])])
    elif known_by == "files":
        source = Shards([write(f"doc_{n}.txt", "\n".join(map(str, d))) for n, d in enumerate(documents)])
    else:
        source = Shards(llmc("a.bin", ids), **{known_by: 0})
    owners = [n for n, document in enumerate(documents) for _ in document]
    batches = list(module(source, seq_len=7, stride=3, isolate_documents=True).train_dataloader())
    for start, batch in zip(range(0, len(ids) - 7, 3), batches, strict=True):
        own = owners[start : start + 8]
        assert batch["targets"][0].tolist() == [ids[start + t + 1] if own[t] == own[t + 1] else -100 for t in range(7)]
        assert batch["document_ids"][0].tolist() == [owner - own[0] for owner in own[:7]]
        assert batch["position_ids"][0].tolist() == [t - own.index(own[t]) for t in range(7)]


def test_the_padding_of_the_last_window_is_a_document_of_its_own():
    source = Shards(llmc("a.bin", range(9)), val_path=llmc("b.bin", [1, 9, 2, 3, 4]), eos_id=9)
    (batch,) = module(source, seq_len=6, isolate_documents=True).val_dataloader()
    assert batch["input_ids"].tolist() == [[1, 9, 2, 3, 9, 9]]
    assert batch["targets"].tolist() == [[9, -100, 3, 4, -100, -100]]
    assert batch["document_ids"].tolist() == [[0, 0, 1, 1, 2, 2]]


def test_an_isolated_window_with_no_target_is_not_evaluated():
    source = Shards(llmc("a.bin", range(9)), val_path=llmc("b.bin", [1, 2, 9, 4]), eos_id=9)
    assert rows(module(source, seq_len=2, isolate_documents=True).val_dataloader(), "targets") == [[2, 9]]


def test_isolation_needs_boundaries():
    with pytest.raises(ConfigError, match="eos_id"):
        module(counting(50), isolate_documents=True)


def test_rows_are_right_past_32_bit_positions():
    size = 2**32 + 1000
    with open("big.bin", "wb") as file:
        file.truncate(2 * size)
        for at in (2**31 - 2, 2**32 - 2):
            file.seek(2 * at)
            file.write(np.arange(1, 6, dtype="<u2").tobytes())
    train = module(Shards("big.bin", dtype="uint16"), stride=1).feed.data.rows("train")
    assert train.count == size - 4
    assert train.gather(np.array([2**31 - 2, 2**32 - 2])).tokens.tolist() == [[1, 2, 3, 4, 5]] * 2
