"""Text and Shards with pack=True."""

import collections
import itertools
import random

import pytest

from lm_datamodule import ConfigError, Mix, ResumeError, Shards, Text
from tests.support import EOS, byte_tokenizer, counting, jsonl, megatron, module, rows, spelt


def pieces_of(batches):
    """Each piece as its inputs and then its last target."""
    found = []
    for batch in batches:
        assert batch["num_targets"] == (batch["targets"] != -100).sum() == (~batch["padding_mask"]).sum()
        keys = ("input_ids", "targets", "position_ids", "document_ids")
        for row in zip(*(batch[key].tolist() for key in keys)):
            for _, columns in itertools.groupby((own for own in zip(*row) if own[1] != -100), lambda own: own[3]):
                inputs, targets, positions, _ = zip(*columns)
                assert inputs[1:] == targets[:-1] and positions == tuple(range(len(inputs)))
                found.append((*inputs, targets[-1]))
    return found


def expected_pieces(documents, seq_len):
    return sorted(tuple(own[at : at + seq_len + 1]) for own in documents for at in range(0, len(own) - 1, seq_len))


def random_documents(rng, count):
    ids = itertools.count()
    return [[next(ids) for _ in range(rng.choice([1, 2, 3, 5, 8, 9, 10, 17, 30]))] for _ in range(count)]


def test_a_long_document_is_cut_into_rows_and_a_rest_that_is_packed():
    source = Text(jsonl("a.jsonl", [{"text": "abcdefghij"}, {"text": "kl"}, {"text": "mno"}]), pack=True)
    batches = list(module(source).train_dataloader())
    found = zip(map(spelt, rows(batches)), map(spelt, rows(batches, "targets")))
    assert sorted(found) == [("abcd", "bcde"), ("efgh", "fghi"), ("ijkl", "j|l|"), ("mno|", "no|.")]


@pytest.mark.parametrize("seed", range(8))
def test_every_target_of_every_document_comes_once_whatever_the_parts(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("lm_datamodule.rows.documents.PART_DOCUMENTS", rng.choice([1, 7, 1000]))
    monkeypatch.setattr("lm_datamodule.rows.documents._FULL_ROWS_AT_ONCE", rng.choice([2, 1000]))
    documents = random_documents(rng, 90)
    paths = [megatron(f"m{at}", [[own] for own in documents[at : at + 30]]) for at in (0, 30, 60)]
    source = Shards(paths, pack=True, shuffle_shards=rng.choice([None, 1]))
    data = module(source, seq_len=8, shuffle=True, val_fraction=0.2, num_workers=int(seed == 0))
    edge = data.summary().splits[0].tokens  # the tail is held out, from inside a document
    train, val = ([[id for id in own if (id < edge) == is_train] for own in documents] for is_train in (True, False))
    assert sorted(pieces_of(data.train_dataloader())) == expected_pieces(train, 8)
    assert sorted(pieces_of(data.val_dataloader())) == expected_pieces(val, 8)
    assert data.summary().splits[0].dropped == sum(len(own) == 1 for own in train)


def test_held_out_documents_stay_whole_and_apart():
    texts = [f"{i} " + "x" * (i % 9) for i in range(300)]
    data = module(Text(jsonl("a.jsonl", ({"text": text} for text in texts)), pack=True), seq_len=32, val_fraction=0.2)
    train, val = pieces_of(data.train_dataloader()), pieces_of(data.val_dataloader())
    assert 30 < len(val) < 90 and sorted(train + val) == sorted((*text.encode(), EOS) for text in texts)
    assert data.summary().splits[0].padding_share < 0.01


def test_packed_text_mixes_resumes_and_is_traced():
    def made(pack=True, **options):
        text = Text(jsonl("a.jsonl", ({"text": "y" * (i % 5 + 1)} for i in range(40))), pack=pack)
        source = Mix({"text": text, "ids": counting(99)})
        return module(source, seq_len=8, shuffle=True, tokenizer=byte_tokenizer(), **options)

    whole, first = list(made(batch_size=4).train_dataloader()), made(batch_size=4)
    next(iter(first.train_dataloader()))
    (half := made(batch_size=2)).load_state_dict(first.state_dict())
    half.setup("fit", rank=1, world_size=2)
    for ours, theirs in zip(half.train_dataloader(), whole[1:], strict=True):
        assert ours["input_ids"].equal(theirs["input_ids"][2:]) and ours["loss_divisor"] == theirs["num_targets"] / 2
    for row in (row for row in first.trace(0) if row.source == "text"):
        lengths = collections.Counter((place.line - 1) % 5 + 1 for place in row.places)
        assert lengths == collections.Counter(map(len, row.text.split("<|endoftext|>")[:-1]))
    with pytest.raises(ResumeError, match="pack was True"):
        made(pack=False).load_state_dict(first.state_dict())


def test_shards_with_no_index_cannot_be_packed():
    with pytest.raises(ConfigError, match="needs an index.*ids_0_99.bin has none"):
        module(counting(99, pack=True, eos_id=0))
