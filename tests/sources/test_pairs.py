import json
import random

import datasets
import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from torch.nn.functional import cross_entropy, logsigmoid

from lm_datamodule import QA, ConfigError, DataError, LMDataModule, Mix, Pairs, TransformersTrainer, pair_sums
from lm_datamodule.cli.main import main
from tests.chat_templates import reply, tokenizer_for, user
from tests.support import SMOL, byte_tokenizer, jsonl, module, plain, rows, spelt, write
from tests.training import on_ranks, trainer

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def pairs(*listed):
    return jsonl("a.jsonl", (dict(zip(("prompt", "chosen", "rejected"), pair)) for pair in listed))


def varied(count=23):
    rng = random.Random(0)
    return pairs(
        *([f"{i}", *("".join(rng.choices(own, k=rng.randint(1, 7))) for own in ("abc", "xyz"))] for i in range(count))
    )


def sides(data, batches=None):
    """The text of the targets of each pair."""
    found = []
    for batch in data.train_dataloader() if batches is None else batches:
        targets = batch.get("targets", batch.get("shift_labels"))
        assert ((targets >= 0) == (batch["side_ids"] >= 0)).all()
        texts = [data.decode(targets[batch["side_ids"] == side]) for side in range(2 * batch["num_pairs"])]
        found += [tuple(text.replace("<|endoftext|>", "|") for text in pair) for pair in zip(texts[::2], texts[1::2])]
    return found


def test_a_padded_batch_has_the_chosen_sides_first():
    (batch,) = module(Pairs(pairs(("p", "a", "xy"), ("q", "bc", "z"))), seq_len=5, batch_size=2).train_dataloader()
    assert list(map(spelt, batch["input_ids"])) == ["p\na||", "q\nbc|", "p\nxy|", "q\nz||"]
    assert list(map(spelt, batch["targets"])) == [".a|..", ".bc|.", ".xy|.", ".z|.."]
    assert (batch["num_pairs"], batch["loss_divisor"], batch["num_targets"]) == (2, 2.0, 10)
    values = torch.where(batch["targets"] < 0, torch.nan, 1).bfloat16()
    assert [sums.tolist() for sums in pair_sums(values, batch)] == [[2, 3], [3, 2]]
    with pytest.raises(ConfigError, match="already shifted"):
        pair_sums(values[:, 1:], batch)


@pytest.mark.parametrize("options", [{}, {"batch_format": "hf", "trim_padding": True}, {"num_workers": 1}])
def test_packed_rows_hold_the_same_whole_pairs(options):
    padded, packed = (module(Pairs(varied(), pack=pack), seq_len=32, **options) for pack in (False, True))
    assert sorted(sides(packed)) == sorted(sides(padded)) and len(sides(padded)) == 23
    assert packed.summary().splits[0].rows == -(
        -sum(len(a + b) + 2 * len(f"{i}") for i, (a, b) in enumerate(sides(padded))) // 32
    )


SHAREGPT = {"conversations": [{"from": "human", "value": "Q\nI"}], "chosen": {"from": "gpt", "value": "A"}}
WHOLE = {"chosen": [user("Q\nI"), reply("A")], "rejected": [user("Q\nI"), reply("B")]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q\nI")], "chosen": [reply("A")], "rejected": [reply("B")]},
        {"instruction": "Q", "input": "I", "chosen": "A", "rejected": "B"},
        SHAREGPT | {"rejected": {"from": "gpt", "value": "B"}},
        WHOLE,
        {side: json.dumps(messages) for side, messages in WHOLE.items()},
        WHOLE | {"prompt": "Q\nI", "messages": WHOLE["chosen"]},
    ],
)
def test_every_form_of_a_pair_gives_the_same_batch(row):
    options = {"tokenizer": tokenizer_for("qwen3_instruct_2507"), "seq_len": 40}
    expected = module(Pairs(pairs(("Q\nI", "A", "B"))), **options)
    assert sides(expected) == [("A<|im_end|>", "B<|im_end|>")]
    found = module(Pairs(jsonl("b.jsonl", [row])), **options)
    assert plain(found.train_dataloader()) == plain(expected.train_dataloader())


def test_only_the_last_reply_has_loss_and_a_bad_side_takes_its_pair_along():
    before = [user("Q"), reply("old"), user("R")]
    good = {"chosen": [*before, reply("A")], "rejected": [*before, reply("B")]}
    path = jsonl("a.jsonl", [good, good | {"rejected": [*before, reply("B", reasoning="Hm.")]}, good])
    options = {"tokenizer": tokenizer_for("smollm2"), "seq_len": 200}
    with pytest.raises(DataError, match="line 2: .*reasoning=False"):
        module(Pairs(path), **options)
    assert sides(module(Pairs(path, on_error="skip"), **options)) == [("A<|im_end|>", "B<|im_end|>")] * 2
    with pytest.raises(DataError, match="line 1: .*no chat template"):
        module(Pairs(path))


def test_two_texts_stand_as_they_are_with_loss_from_where_they_differ():
    texts = [("Q: a b", "Q: a cd"), ("same", "same"), ("ab", "abc")]
    path = jsonl("a.jsonl", ({"chosen": one, "rejected": other} for one, other in texts))
    with pytest.warns(UserWarning, match="1 rows are dropped"):
        data = module(Pairs(path, chat_template="{{ unused }}"), seq_len=9)
    assert sides(data) == [("b|", "cd|"), ("|", "c|")] and data.trace(0)[0].text.startswith(
        "Q: a b<|endoftext|>Q: a cd"
    )
    with pytest.warns(UserWarning, match="name that with prompt"):
        module(Pairs(jsonl("b.jsonl", [{"query": "Q", "chosen": "aa", "rejected": "bb"}])))
    with pytest.raises(DataError, match="system=None"):
        module(Pairs(jsonl("b.jsonl", [{"system": "S", "prompt": "Q", "chosen": "a", "rejected": "b"}])))


@pytest.mark.filterwarnings("ignore:.*do not fit")
@pytest.mark.parametrize(
    ("pack", "overlong", "expected"),
    [
        (False, "cut", [("a|", "x|"), ("b|", "stuvwxy"), ("cdefg|", "vwxyz|")]),
        (False, "drop", [("a|", "x|"), ("cdefg|", "vwxyz|")]),
        (True, "cut", [("a|", "x|"), ("b|", "stuv"), ("cde", "vwx")]),
        (True, "truncate", [("a|", "x|"), ("b|", "stu|"), ("cd|", "vw|")]),
        (True, "drop", [("a|", "x|")]),
    ],
)
def test_a_pair_is_kept_cut_or_dropped_as_one(pack, overlong, expected):
    path = pairs(("p", "a", "x"), ("p", "b", "stuvwxyz"), ("p", "cdefg", "vwxyz"), ("too long for a row", "a", "x"))
    data = module(Pairs(path, pack=pack, overlong=overlong), seq_len=8)
    assert sorted(sides(data)) == expected and data.summary().splits[0].dropped == 4 - len(expected)
    with pytest.raises(DataError, match=f"line 2: this {'pair has 14' if pack else 'example has 11'} tokens"):
        module(Pairs(path, pack=pack, overlong="error"), seq_len=8)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("count", [2, 23])
def test_each_pair_counts_once_in_evaluation(pack, count):
    expected = sorted(sides(module(Pairs(varied(count)), seq_len=32)))
    source = Pairs(jsonl("b.jsonl", [{"prompt": "p", "chosen": "a", "rejected": "b"}]), val_path="a.jsonl", pack=pack)
    for ranks in (1, 2, 3):
        data, by_rank = module(source, seq_len=32, batch_size=2), []
        for rank in range(ranks):
            data.setup("validate", rank=rank, world_size=ranks)
            by_rank.append(list(data.val_dataloader()))
        batches = [batch for own in by_rank for batch in own]
        assert sorted(sides(data, batches)) == expected and len(set(map(len, by_rank))) == 1
        assert all(batch["loss_divisor"] == max(1, batch["num_pairs"]) for batch in batches)


def log_probabilities(model, batch):
    logits = model(**batch | {"labels": None}).logits
    return pair_sums(-cross_entropy(logits.flatten(0, 1), batch["shift_labels"].flatten(), reduction="none"), batch)


class Preferring(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **SIZES))

    def training_step(self, batch):
        chosen, rejected = log_probabilities(self.model, batch)
        return -logsigmoid(0.1 * (chosen - rejected)).sum() / batch["num_items_in_batch"]

    def validation_step(self, batch):
        self.log("val", self.training_step(batch), batch_size=batch["num_pairs"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def _trained(pack, batch_size, accumulate):
    options = {"seq_len": 32, "tokenizer": byte_tokenizer(), "batch_format": "hf", "batch_size": batch_size}
    data, model = LMDataModule(Pairs("a.jsonl", val_path="b.jsonl", pack=pack), **options), Preferring()
    (fitting := trainer(max_steps=2, max_epochs=1, accumulate_grad_batches=accumulate, limit_val_batches=1.0)).fit(
        model, data
    )
    loss = fitting.validate(model, data, verbose=False)[0]["val"]
    return [loss, *torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()]


@pytest.mark.parametrize("pack", [False, True])
def test_gradients_and_the_validation_loss_agree_across_layouts(pack):
    varied(40)
    jsonl("b.jsonl", ({"prompt": "v", "chosen": "a" * i, "rejected": "x"} for i in (1, 2)))
    expected = _trained(pack, 6, 1)
    assert _trained(pack, 2, 3) == pytest.approx(expected, abs=2e-6)
    for found in on_ranks(3, _trained, pack, 1, 2):
        assert found == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("pack", [False, True])
def test_a_mix_of_pairs_resumes_on_other_ranks_and_is_traced(pack):
    jsonl("b.jsonl", ({"prompt": f"q{i}", "chosen": "mm", "rejected": "nn"} for i in range(20)))
    source = Mix({"a": Pairs(varied(), pack=pack), "b": Pairs("b.jsonl", pack=pack)})
    options = {"seq_len": 32, "shuffle": True, "tokenizer": byte_tokenizer()}
    data = module(source, batch_size=4, **options)
    first = next(batches := iter(data.train_dataloader()))
    state, found = data.state_dict(), []
    assert state["cursor"]["tokens"] == first["input_ids"].numel()
    assert rows([first], "source_ids") == [int(ord("q") in row) for row in rows([first])]
    for rank in range(2):
        (resumed := module(source, batch_size=2, **options)).load_state_dict(state)
        resumed.setup("fit", rank=rank, world_size=2)
        found += sides(data, [next(iter(resumed.train_dataloader()))])
    assert found == sides(data, [next(batches)])
    assert sum(len(row.places) for row in data.trace(0)) == first["num_pairs"]


def test_what_cannot_hold_pairs_is_refused():
    for other in (QA("a.jsonl"), Pairs("a.jsonl", pack=True)):
        with pytest.raises(ConfigError, match="Pairs mix only with other Pairs"):
            Mix({"a": Pairs("a.jsonl"), "b": other})
    with pytest.raises(ConfigError, match='"tuple" cannot say which targets'):
        LMDataModule(Pairs("a.jsonl"), batch_format="tuple")
    with pytest.raises(DataError, match='no column "rejected"'):
        module(Pairs(write("a.csv", "prompt,chosen\na,b\n")))


def test_inspect_shows_both_sides(capsys):
    main(
        [
            "inspect",
            "data=pairs",
            f"data.source.path={pairs(*[('p', 'good', 'bad')] * 9)}",
            "data.tokenizer=gpt2",
            "data.seq_len=4",
            "data.val_fraction=0",
        ]
    )
    assert "⟦p\n⟧good<|endoftext|> [1 padding] ┃ ⟦p\n⟧bad<|endoftext|>" in capsys.readouterr().out


def test_log_probabilities_and_the_dpo_loss_are_those_of_trl():
    from trl import DPOConfig, DPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    template = tokenizer.chat_template.replace("'<|im_end|>' + '\n'", "'<|im_end|>'")  # nothing follows the stop token
    assert template != tokenizer.chat_template
    tokenizer.chat_template = template
    torch.manual_seed(0)
    model, reference = (
        transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **SIZES)
        )
        for _ in range(2)
    )
    listed = [
        {"prompt": [user(f"{i}?")], "chosen": [reply("Yes " * i)], "rejected": [reply(f"No {i}")]} for i in range(1, 6)
    ]
    config = DPOConfig("out", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False)
    theirs = DPOTrainer(
        model, reference, config, train_dataset=datasets.Dataset.from_list(listed), processing_class=tokenizer
    )
    expected = theirs.compute_loss(model, theirs.data_collator(list(theirs.train_dataset))).item()
    for pack, batch_size in ((False, 5), (True, 1)):
        options = {"tokenizer": tokenizer, "seq_len": 500, "batch_size": batch_size, "batch_format": "hf"}
        (batch,) = module(Pairs(jsonl("a.jsonl", listed), pack=pack), **options).train_dataloader()
        (chosen, rejected), (chosen_before, rejected_before) = (
            log_probabilities(own, batch) for own in (model, reference)
        )
        loss = (
            -logsigmoid(0.1 * (chosen - chosen_before - rejected + rejected_before)).sum() / batch["num_items_in_batch"]
        )
        assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("prompt", ["R", "", "S\n\nQ", None])
def test_sides_that_are_whole_chats_stand_as_they_are(prompt):
    before = [{"role": "system", "content": "S"}, user("Q"), reply("old"), user("R")]
    whole, options = (
        {"chosen": [*before, reply("A")], "rejected": [*before, reply("B")]},
        {"tokenizer": tokenizer_for("smollm2"), "seq_len": 99},
    )
    expected = plain(module(Pairs(jsonl("a.jsonl", [whole])), **options).train_dataloader())
    row = (
        whole | {"prompt": prompt}
        if prompt is not None
        else {"prompt": "R", "messages": whole["chosen"], "chosen": "A", "rejected": "B"}
    )
    assert plain(module(Pairs(jsonl("b.jsonl", [row])), **options).train_dataloader()) == expected
    with pytest.raises(DataError, match="the prompt is not in it"):
        module(Pairs(jsonl("c.jsonl", [whole | {"prompt": "Other"}])), **options)
    with pytest.raises(DataError, match="as Python prints them"):
        module(Pairs(jsonl("d.jsonl", [{"prompt": "Q"} | {side: str(own) for side, own in whole.items()}])), **options)


@pytest.mark.filterwarnings("ignore:.*start differently")
def test_two_texts_are_split_by_their_question_or_else_evenly():
    def split(texts):
        data = module(
            Pairs(jsonl("a.jsonl", ({"chosen": a, "rejected": b} for a, b in texts))), seq_len=64, val_fraction=0.2
        )
        return [
            [spelt(row) for row in rows(loader)[::2]] for loader in (data.train_dataloader(), data.val_dataloader())
        ]

    assert 25 < len(split((f"Good {i}", f"Bad {i}") for i in range(200))[1]) < 55
    asked = [f"\n\nHuman: {i}?\n\nAssistant: {start}" for i in range(100) for start in ("", "Well, ", "So ")]
    train, val = ({text.partition("?")[0] for text in own} for own in split((f"{a}yes", f"{a}no") for a in asked))
    assert val and not train & val


def test_the_same_reply_on_both_sides_is_counted():
    for tokenizer in (byte_tokenizer(), tokenizer_for("smollm2")):
        data = module(Pairs(pairs(("p", "a", "a"), ("p", "a", "b"))), tokenizer=tokenizer, seq_len=200)
        assert "1 pair with the same reply on both sides" in str(data.summary())


def test_the_trainer_of_transformers_needs_a_loss_for_pairs():
    data = module(Pairs(varied()), seq_len=32, batch_format="hf")
    args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], max_steps=1, save_strategy="no")
    with pytest.raises(ConfigError, match="compute_loss"):
        TransformersTrainer(model=Preferring().model, args=args, data=data)

    class Own(TransformersTrainer):
        def compute_loss(self, model, inputs, **_):
            chosen, rejected = log_probabilities(model, inputs)
            return -logsigmoid(0 * (chosen - rejected)).sum() / inputs["num_items_in_batch"]

    assert Own(model=Preferring().model, args=args, data=data).train().training_loss == pytest.approx(0.693, abs=1e-3)
