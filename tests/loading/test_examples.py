"""`carry`, the keys for examples, `loss_unit`, `keep_end` and `predict_dataloader(split=)`."""

import csv
import itertools
import random
import re

import datasets
import pytest
import torch
from lightning.pytorch import LightningModule
from torch.nn.functional import cross_entropy

from lm_datamodule import QA, Chat, ConfigError, DataError, LMDataModule, Mix, Pairs, Text, Tokenized, example_sums
from lm_datamodule.rows.block import BATCH_KEYS
from tests.loading.test_loss_divisor import Tiny
from tests.support import PLAIN_CHAT, byte_tokenizer, jsonl, module, plain, rows, spelt, write
from tests.training import on_ranks, trainer

# Earlier replies lose their marks, so each reply needs an example of its own.
DIVIDING = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:{% else %}"
    "{% if loop.last %}*{% endif %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}"
)
pytestmark = pytest.mark.filterwarnings("ignore:.*(some examples do not fit|also evaluated)")


def record(n):
    """Every text with loss spells the record's number, which it also carries."""
    question, answer = f"q{n}" + "?" * (n % 7), f"<{n}>" + "a" * (n % 5)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    ids = [*question.encode(), *answer.encode()]
    carried = {"n": n, "score": n / 4, "is_odd": n % 2 == 1, "vector": [n, -n], "name": f"no. {n}"}
    return carried | {"question": question, "answer": answer, "messages": turns * (1 + n % 3), "input_ids": ids}


def pair(n):
    return {"n": n, "prompt": f"q{n}" + "?" * (n % 7), "chosen": f"<{n}>+", "rejected": f"<{n}>-" + "b" * (n % 4)}


def made(source, **options):
    usual = {"seq_len": 96, "batch_size": 3, "val_fraction": 0.1, "tokenizer": byte_tokenizer()}
    return LMDataModule(source, **usual | options)


def texts_of(batch):
    """The targets of each example."""
    targets = batch.get("targets", batch.get("shift_labels"))
    assert ((batch["example_ids"] >= 0) == (targets != -100)).all()
    assert batch["example_ids"].max() == batch["num_examples"] - 1
    return [spelt(targets[batch["example_ids"] == number]) for number in range(batch["num_examples"])]


def random_source(rng, first):
    kind, pack = rng.choice(["qa", "chat", "divided chat", "tokenized"]), rng.random() < 0.5
    columns = {"qa": ["question", "answer"], "tokenized": ["input_ids"]}.get(kind, ["messages"])
    carry = rng.sample(["n", "score", "is_odd", "vector", "name"], 5)
    records = (
        {name: record(n)[name] for name in [*columns, *carry]} for n in range(first, first + rng.randrange(70, 100))
    )
    options = {"path": jsonl(f"{first}.jsonl", records), "carry": carry, "keep_end": rng.random() < 0.5}
    if kind == "divided chat":
        return Chat(**options, chat_template=DIVIDING, pack=True)
    return (
        {"qa": QA, "tokenized": Tokenized}[kind](**options, pack=pack)
        if kind != "chat"
        else Chat(**options, chat_template=PLAIN_CHAT, pack=pack)
    )


@pytest.mark.parametrize("seed", range(12))
def test_carried_values_stay_with_their_examples_through_packing_division_workers_a_mix_and_a_resume(seed):
    rng = random.Random(seed)
    members = {f"s{number}": random_source(rng, 100 * number) for number in range(rng.randint(1, 3))}
    source = Mix(members) if len(members) > 1 else members["s0"]
    options = {
        "seq_len": 256,
        "trim_padding": rng.random() < 0.5,
        "batch_format": rng.choice(["dict", "hf"]),
        "seed": seed,
    }
    data = made(source, **options, num_workers=2 * (seed % 4 == 0))
    batches = list(itertools.islice(data.train_dataloader(), 1))
    (resumed := made(source, **options, batch_size=2)).load_state_dict(data.state_dict())
    batches += resumed.train_dataloader()
    data.teardown()
    for batch in [*batches, *resumed.val_dataloader()]:
        numbers = [{int(n) for n in re.findall(r"<(\d+)>", text)} for text in texts_of(batch)]
        assert numbers == [{n} for n in batch["n"].tolist()] and batch.keys() - BATCH_KEYS == set(
            source.carried_columns
        )
        for name in ("score", "is_odd", "vector", "name"):
            assert plain([batch])[0][name] == [record(n)[name] for (n,) in numbers]
        for example, last in enumerate(batch["last_positions"].tolist()):
            assert example in batch["example_ids"].flatten()[last - 2 : last + 1]
    everything = list(resumed.predict_dataloader("train"))
    by_number = dict(zip(rows(everything, "example_numbers"), rows(everything, "n"), strict=True))
    assert sorted(by_number) == list(range(len(by_number))) and sorted(by_number.values()) == [
        by_number[i] for i in sorted(by_number)
    ]
    assert [by_number[number] for number in rows(batches, "example_numbers")] == rows(batches, "n")


def test_the_type_of_a_column_is_that_of_all_its_values():
    values = {"whole": [1, 2], "mixed": [1, 2.5], "truth": [True, False], "same": [[1], [2]], "uneven": [[1], [2, 3]]}
    values |= {"text": [1, "b"], "nested": [{"a": 1}, {"a": 2}], "large": [2**62, 1]}
    paths = [
        jsonl(f"{i}.jsonl", [{"question": "q", "answer": "a"} | {k: v[i] for k, v in values.items()}]) for i in (0, 1)
    ]
    batches = list(module(QA(paths, carry=list(values))).train_dataloader())
    dtypes = {name: getattr(batches[0][name], "dtype", list) for name in values}
    assert list(dtypes.values()) == [torch.int64, torch.float32, torch.bool, torch.int64, list, list, list, torch.int64]
    assert {name: [batch[name][0] for batch in plain(batches)] for name in values} == values


@pytest.mark.parametrize("form", ["csv", "parquet", "data set", "transform"])
def test_every_form_of_a_table_carries_the_same_values(form):
    records = [
        {"question": "q", "answer": "a", "margin": m, "good": g, "id": i}
        for m, g, i in [(1, True, "007"), (0.5, False, "12")]
    ]
    table = datasets.Dataset.from_list(records)
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    table.to_parquet("a.parquet")
    options = {"data set": {"dataset": table}, "transform": {"path": "a.csv", "transform": dict}}.get(
        form, {"path": f"a.{form}"}
    )
    (batch,) = plain(module(QA(**options, carry=["margin", "good", "id"]), batch_size=2).train_dataloader())
    assert (batch["margin"], batch["good"], batch["id"]) == ([1, 0.5], [True, False], ["007", "12"])


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("trim", [False, True])
def test_pair_i_has_the_examples_2i_and_the_next_and_with_keep_end_each_ends_in_its_end_token(pack, trim):
    source = Pairs(jsonl("a.jsonl", map(pair, range(40))), pack=pack, carry=["n"], keep_end=True)
    data = made(source, trim_padding=trim)
    for batch in [*data.train_dataloader(), *data.val_dataloader()]:
        expected = [pair(n)[side] + "|" for n in batch["n"].tolist() for side in ("chosen", "rejected")]
        assert texts_of(batch) == expected and batch["loss_divisor"] == batch["num_pairs"] == len(batch["n"])
        assert batch["side_ids"].equal(batch["example_ids"]) and (batch["example_numbers"].view(-1, 2) % 2).equal(
            torch.tensor([[0, 1]] * len(batch["n"]))
        )
        last, inputs = batch["last_positions"], batch["input_ids"].flatten()
        assert [spelt(inputs[at - len(text) + 1 : at + 1]) for at, text in zip(last, expected)] == expected
        assert (batch["targets"].flatten()[last] == -100).all() and not batch["padding_mask"].flatten()[last].any()


@pytest.mark.parametrize(
    ("overlong", "inputs", "targets"), [("truncate", "q\nabc|", ".abc|."), ("cut", "q\nabcd", ".abcd.")]
)
@pytest.mark.parametrize("pack", [False, True])
def test_with_keep_end_a_row_holds_seq_len_tokens(overlong, inputs, targets, pack):
    path = jsonl("a.jsonl", [{"question": "q", "answer": answer} for answer in ("abc", "abcdef")])
    data = module(QA(path, keep_end=True, overlong=overlong, pack=pack), seq_len=6, batch_size=2)
    (batch,) = data.train_dataloader()
    found = sorted(zip(map(spelt, batch["input_ids"]), map(spelt, batch["targets"])))
    assert found == sorted([("q\nabc|", ".abc|."), (inputs, targets)])


def test_filler_is_no_example_and_evaluation_divides_none():
    data = made(
        QA(jsonl("a.jsonl", map(record, range(9))), val_path=jsonl("b.jsonl", [record(9)])), loss_unit="example"
    )
    found = []
    for rank in range(2):
        data.setup("validate", rank=rank, world_size=2)
        (batch,) = data.val_dataloader()
        found.append((texts_of(batch), batch["loss_divisor"], example_sums(torch.ones(3, 96), batch).tolist()))
    assert found == [(["<9>aaaa|"], 1, [8]), ([], 1, [])]


def test_prompts_carry_their_values():
    path = jsonl("a.jsonl", map(record, range(60)))
    for source in (QA(path, carry=["n", "name"]), Chat(path, chat_template=DIVIDING, pack=True, carry=["n", "name"])):
        batches = list(made(source).prompt_dataloader())
        found = [int(re.search(r"\d+", text)[0]) for batch in batches for text in batch["references"]]
        assert found and found == rows(batches, "n") and batches[0]["name"][0] == f"no. {found[0]}"


def test_floats_stay_float32_under_true_half_precision():
    class Keeps(LightningModule):
        def predict_step(self, batch):
            return batch["score"]

    data = made(QA(dataset=[record(1) | {"score": 1.001}], carry=["score"]), val_fraction=0)
    data.predict_dataloader = lambda: LMDataModule.predict_dataloader(data, "train")
    (scores,) = trainer(precision="bf16-true").predict(Keeps(), data)
    assert scores.equal(torch.tensor([1.001]))


def sources():
    chat, qa = Chat("a.jsonl", chat_template=DIVIDING, pack=True), QA("a.jsonl", pack=True)
    return {"packed": qa, "masked mix": Mix({"chat": chat, "qa": QA("a.jsonl")}, epoch_rows=36)}


def data_of(name, batch_size):
    sets = {"held": QA("a.jsonl", max_documents=4)} if name == "masked mix" else None
    options = {"seq_len": 128 if sets else 32, "val_fraction": 0, "eval_sets": sets}
    return made(sources()[name], batch_size=batch_size, loss_unit="example", **options)


class ByExample(Tiny):
    def terms(self, batch):
        losses = cross_entropy(self.logits(batch).transpose(1, 2), batch["targets"], reduction="none")
        return example_sums(losses, batch) / example_sums(torch.ones_like(losses), batch)

    def training_step(self, batch):
        return self.terms(batch).sum() / batch["loss_divisor"]


def _fitted(name, ranks):
    trainer(max_steps=2, accumulate_grad_batches=2).fit(model := ByExample(), data_of(name, 6 // ranks))
    return model.weights()


@pytest.mark.parametrize(("name", "ranks"), [("packed", 1), ("packed", 3), ("masked mix", 1), ("masked mix", 2)])
def test_by_example_the_gradient_on_any_ranks_is_that_of_one_large_batch(name, ranks):
    jsonl("a.jsonl", map(record, range(100)))
    model, counts = ByExample(), set()
    optimizer = model.configure_optimizers()
    for batch in itertools.islice(data_of(name, 12).train_dataloader(), 2):
        model.terms(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.add(batch["num_examples"])
    assert (
        abs(on_ranks(ranks, _fitted, name, ranks)[0] - model.weights()).max()
        < 2e-6
        < abs(Tiny().weights() - model.weights()).max()
    )


def test_a_masked_example_is_not_counted():
    jsonl("a.jsonl", map(record, range(100)))
    data = made(
        QA("a.jsonl", carry=["n"]),
        val_fraction=0,
        eval_sets={"held": QA("a.jsonl", max_documents=4)},
        batch_size=1,
        loss_unit="example",
    )
    data.setup("fit", accumulate=100)
    batches = list(data.train_dataloader())
    assert sorted(rows(batches, "n")) == list(range(4, 100)) and {batch["loss_divisor"] for batch in batches} == {0.96}


def test_carry_changes_no_row_and_may_be_added_at_resume():
    path = jsonl("a.jsonl", map(record, range(100)))
    batches = iter((data := made(QA(path, pack=True))).train_dataloader())
    next(batches)
    (resumed := made(QA(path, pack=True, carry=["n"]), loss_unit="example")).load_state_dict(data.state_dict())
    assert rows(resumed.train_dataloader()) == rows(batches)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (lambda: QA("a.jsonl", carry=["labels"]), {}, ConfigError, "is a key of batches"),
        (lambda: QA("a.jsonl", carry="n"), {}, ConfigError, "carry must be a list"),
        (lambda: QA("a.jsonl", carry=["scor"]), {}, DataError, 'line 1: there is no column "scor"'),
        (lambda: QA(dataset=[record(1), record(2) | {"n": None}], carry=["n"]), {}, DataError, 'row 2: "n" is null'),
        (lambda: Mix({"a": QA("a.jsonl", carry=[]), "b": Text("a.txt")}), {}, ConfigError, "carry the same columns"),
        (
            lambda: QA(write("a.csv", "question,answer,n\nq,a,.5\nq,a,\n"), carry=["n"]),
            {},
            DataError,
            'line 3: .* "n" is empty',
        ),
        (lambda: QA(dataset=[record(1) | {"n": b"x"}], carry=["n"]), {}, DataError, "is of the type bytes"),
        (lambda: Text("a.txt"), {"loss_unit": "example"}, ConfigError, "Text has no examples"),
        (lambda: QA("a.jsonl", carry=[]), {"batch_format": "tuple"}, ConfigError, "of which example"),
        (lambda: Chat("a.jsonl", chat_template=DIVIDING, carry=[]), {}, DataError, "line 3: .* Set pack=True, or"),
        (
            lambda: Chat("a.jsonl", chat_template=DIVIDING, carry=[], pack=True),
            {"seq_len": 40},
            DataError,
            "Set seq_len=66 or more",
        ),
        (lambda: Text("a.txt", stream=True), {}, ConfigError, "training rows have no end"),
    ],
)
def test_what_cannot_work_is_refused(source, options, error, message):
    jsonl("a.jsonl", map(record, range(3)))
    write("a.txt", "text " * 100)
    with pytest.raises(error, match=message):
        made(source(), val_fraction=0, **options).predict_dataloader("train")
