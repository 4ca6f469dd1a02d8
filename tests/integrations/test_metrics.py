import math

import pytest
import torch

from lm_datamodule import QA, Chars, ConfigError, LMDataModule, Mix, Shards, Text
from tests.support import byte_tokenizer, counting, jsonl, module, write
from tests.training import Recorder, on_ranks, trainer
from tests.vocabularies import ENDS, load


def results(data, prefix=""):
    """For a model whose loss is one bit at every target."""
    metrics = data.metrics(prefix)
    for batch in data.val_dataloader():
        metrics.update(torch.full((data.batch_size, data.seq_len), math.log(2)), batch)
    return {key: value.item() for key, value in metrics.compute().items()}


@pytest.mark.parametrize("format", ["dict", "hf", "tuple"])
def test_special_tokens_count_in_the_loss_and_not_in_bits_per_byte(format):
    data = module(Text(write("a.txt", "train"), val_path=write("b.txt", "ab<|endoftext|>é")), batch_format=format)
    expected = {"val_loss": math.log(2), "val_perplexity": 2, "val_bits_per_byte": 1}
    assert results(data, prefix="val_") == pytest.approx(expected)


@pytest.mark.parametrize("name", ENDS)
def test_tokens_add_up_to_the_bytes_of_their_text(name):
    text = " naïve class, 你好 😀" if name != "t5" else " class, café"
    source = Text(write("a.txt", "some text to train on"), val_path=write("b.txt", "A" + text))
    data = module(source, tokenizer=load(name), eos_token=ENDS[name])
    found = results(data)
    if name == "bert":  # WordPiece does not say where spaces were
        assert found.keys() == {"loss", "perplexity"}
    else:
        has_bos = name == "llama"  # then " A" is a target too
        tokens = len(data.encode("A" + text)) - (not has_bos)
        assert found["bits_per_byte"] == pytest.approx(tokens / (len(text.encode()) + 2 * has_bos))


def test_characters_and_bare_shards():
    chars = Chars(write("a.txt", "aaaaa"), val_path=write("b.txt", "aé你"), alphabet="corpus")
    assert results(module(chars))["bits_per_byte"] == pytest.approx(2 / 5)
    assert "bits_per_byte" not in results(module(counting(99), val_fraction=0.5))
    wider = Shards(counting(99).path, val_path=counting(12, 250).path, vocab_size=300)
    assert results(module(wider, tokenizer=byte_tokenizer()))["bits_per_byte"] == pytest.approx(1)


def test_a_loss_that_is_not_finite_shows_unless_it_has_no_target():
    data = module(counting(99, val_path=counting(3, 500).path))
    (batch,), metrics = data.val_dataloader(), data.metrics()
    assert metrics(torch.tensor([[1, 2, math.nan, math.inf]]), batch)["loss"] == 1.5
    metrics.update(torch.tensor([[1, math.inf, 0, 0]]), batch)
    assert metrics.compute()["loss"].isnan()
    with pytest.raises(ConfigError, match=r'\[1, 4\], and got \[\]. Compute them with reduction="none"'):
        metrics.update(torch.tensor(1.0), batch)


class Measured(Recorder):
    def __init__(self, data):
        super().__init__()
        self.metrics = data.metrics()

    def validation_step(self, batch):
        self.metrics.update((batch["source_ids"][:, None] + 0.5).expand_as(batch["targets"]), batch)

    def on_validation_epoch_end(self):
        self.log_dict(self.metrics.compute(), sync_dist=True)


def _in_half_precision(source):
    data = LMDataModule(source, seq_len=8, batch_size=5, tokenizer=byte_tokenizer(), val_fraction=0)
    return [
        trainer(precision=name).validate(Measured(data), data, verbose=False)[0] for name in ("bf16-true", "16-true")
    ]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_mix_reports_each_source_in_any_precision(ranks):
    pairs = jsonl("b.jsonl", [{"question": "q", "answer": "aa"}] * 1001)
    sources = {
        "text": Text(write("a.txt", "x" * 99), val_path=write("b.txt", "y" * 7001)),
        "none": Text(write("c.txt", "z" * 99)),
        "qa": QA(jsonl("a.jsonl", [{"question": "q", "answer": "a"}]), val_path=pairs),
    }
    loss, bit = (7001 * 0.5 + 3003 * 2.5) / 10_004, math.log(2)
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": (7000 * 0.5 + 2002 * 2.5) / 9002 / bit}
    expected |= {"loss/text": 0.5, "loss/qa": 2.5, "bits_per_byte/text": 0.5 / bit, "bits_per_byte/qa": 2.5 / bit}
    assert on_ranks(ranks, _in_half_precision, Mix(sources))[-1] == [pytest.approx(expected)] * 2
