import json
import random

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from lm_datamodule import QA, Batch, ConfigError, LMDataModule, Mix, Text, cu_seqlens, flex_mask, sdpa_mask
from lm_datamodule.cli.gpt import GPT
from tests.support import byte_tokenizer, counting, jsonl, module


@pytest.fixture
def path():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdef", k=rng.randint(1, 9))) for _ in range(48)]
    return jsonl("a.jsonl", ({"question": a, "answer": b, "text": a + b} for a, b in zip(words, words[24:])))


@pytest.mark.parametrize("format", ["dict", "hf"])
@pytest.mark.parametrize("kind", ["text", "padded", "packed"])
def test_tensors_are_fresh_contiguous_and_int64(path, format, kind):
    source = Text(path) if kind == "text" else QA(path, pack=kind == "packed")
    batches = list(module(source, seq_len=24, batch_size=2, batch_format=format).train_dataloader())
    tensors = [(key, value) for batch in batches for key, value in batch.items() if torch.is_tensor(value)]
    assert len({tensor.untyped_storage().data_ptr() for _, tensor in tensors}) == len(tensors)
    dtypes = {"padding_mask": torch.bool} | dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"), torch.int32)
    assert all(tensor.is_contiguous() and tensor.dtype == dtypes.get(key, torch.int64) for key, tensor in tensors)
    assert type(batches[0]["loss_divisor" if format == "dict" else "num_items_in_batch"]) is float
    assert format == "hf" or type(batches[0]["num_targets"]) is int


def test_a_tuple_is_inputs_and_targets(path):
    batch = next(iter(module(counting(9), batch_format="tuple").train_dataloader()))
    assert type(batch) is Batch and (batch.inputs.tolist(), batch.targets.tolist()) == ([[0, 1, 2, 3]], [[1, 2, 3, 4]])
    with pytest.raises(ConfigError, match="cannot say where documents start"):
        LMDataModule(QA(path, pack=True), batch_format="tuple")


def test_hf_batches_written_out():
    path = jsonl("a.jsonl", [{"question": "a", "answer": "b"}] * 2)
    padded = next(iter(module(QA(path), batch_format="hf").train_dataloader()))
    assert {key: torch.as_tensor(value).tolist() for key, value in padded.items()} == {
        "input_ids": [[97, 10, 98, 256]],
        "labels": [[-100, -100, 98, 256]],
        "shift_labels": [[-100, 98, 256, -100]],
        "attention_mask": [[1, 1, 1, 0]],
        "num_items_in_batch": 2,
    }
    (packed,) = module(QA(path, pack=True), seq_len=8, batch_format="hf").train_dataloader()
    assert packed["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]] and "attention_mask" not in packed
    assert packed["cu_seq_lens_q"].tolist() == packed["cu_seq_lens_k"].tolist() == [0, 3, 6, 8]
    assert packed["seq_idx"].tolist() == [[0, 0, 0, 1, 1, 1, 2, 2]]
    assert (packed["max_length_q"], packed["max_length_k"], packed["use_cache"]) == (3, 3, False)


def hf_model(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def one_at_a_time(logits_of, path):
    """The summed loss of the examples, with no help from the DataModule."""
    total = 0.0
    with open(path) as file:
        for row in map(json.loads, file):
            ids, first = torch.tensor([*f"{row['question']}\n{row['answer']}".encode(), 256]), len(row["question"])
            total += torch.nn.functional.cross_entropy(
                logits_of(ids[None, :-1])[0, first:], ids[first + 1 :], reduction="sum"
            )
    return total.item()


def evaluation(path, pack, **options):
    source = QA(jsonl("t.jsonl", [{"question": "q", "answer": "a"}]), val_path=path, pack=pack)
    return list(module(source, seq_len=48, batch_size=3, **options).val_dataloader())


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_transformers_get_the_loss_of_the_examples_one_at_a_time(path, family):
    model = hf_model(family)
    expected = pytest.approx(one_at_a_time(lambda ids: model(ids).logits, path), rel=1e-5)

    def total(batches, without=()):
        kept = ({key: value for key, value in batch.items() if key not in without} for batch in batches)
        return sum(model(**batch).loss.item() * batch["num_items_in_batch"] for batch in kept)

    packed = evaluation(path, True, batch_format="hf")
    assert total(packed) == expected
    assert total(evaluation(path, False, batch_format="hf")) == expected
    assert total(evaluation(path, False, batch_format="hf", trim_padding=True)) == expected
    assert total(packed, without=["position_ids"]) != expected


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("isolate", [False, True])
def test_transformers_get_the_loss_of_windows_in_a_mix(path, family, isolate):
    model, options = hf_model(family), {"seq_len": 32, "batch_size": 2, "tokenizer": byte_tokenizer()}
    ours, theirs = (
        next(
            iter(
                module(Mix({"a": Text(path)}), isolate_documents=isolate, batch_format=f, **options).train_dataloader()
            )
        )
        for f in ("dict", "hf")
    )
    documents, total = ours.get("document_ids", torch.zeros(2, 32)), 0.0
    for inputs, targets, own in zip(ours["input_ids"], ours["targets"], documents):
        for here in (own == number for number in own.unique()):
            total += torch.nn.functional.cross_entropy(
                model(inputs[None, here]).logits[0], targets[here], reduction="sum"
            )
    assert model(**theirs).loss.item() == pytest.approx(total.item() / ours["num_targets"], rel=1e-5)


@torch.no_grad()
def test_the_built_in_gpt_does_too(path):
    torch.manual_seed(0)
    model = GPT(260, 48, metrics=None, width=32)
    model.tokens.weight.mul_(20)
    expected = pytest.approx(one_at_a_time(lambda ids: model.hidden(ids) @ model.tokens.weight.T, path), rel=1e-5)
    packed = evaluation(path, True)
    assert sum(model(batch).sum().item() for batch in packed) == expected
    leaking = ({key: batch[key] for key in ("input_ids", "targets")} for batch in packed)
    assert sum(model(batch).sum().item() for batch in leaking) != expected


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_attention_helpers_agree():
    documents = torch.tensor([[0, 0, 1], [0, 0, 0]])
    assert sdpa_mask(documents)[0, 0].int().tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert cu_seqlens(documents).tolist() == [0, 2, 3, 6] and cu_seqlens(documents).dtype == torch.int32
    documents = (torch.rand(2, 200, generator=torch.manual_seed(0)) < 0.05).cumsum(1)
    query, key, value = torch.randn(3, 2, 2, 200, 16)
    expected = scaled_dot_product_attention(query, key, value, sdpa_mask(documents))
    assert torch.allclose(flex_attention(query, key, value, block_mask=flex_mask(documents)), expected, atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pinned_batches_hold_the_same(path):
    plain, pinned = (
        module(QA(path, pack=True), seq_len=24, pin_memory=pin).train_dataloader() for pin in (False, True)
    )
    for one, other in zip(plain, pinned):
        assert all(other[key].is_pinned() and other[key].equal(one[key]) for key in one if torch.is_tensor(one[key]))
