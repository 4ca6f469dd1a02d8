"""With `balance`, each step has the rows that it has without, and its slowest rank has less to do."""

import collections
import itertools
import random
import re

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lm_datamodule import QA, ConfigError, DataError, Mix, Pairs, Shards, Text
from lm_datamodule.cli.main import main
from lm_datamodule.order.balance import deal, rank_costs
from lm_datamodule.resume.agreement import check_agreement
from tests.support import EOS, PLAIN_CHAT, byte_tokenizer, counting, jsonl, llmc, module, plain
from tests.training import fit, on_ranks

SEQ_LEN = 32
ISOLATED, TRIMMED = {"isolate_documents": True}, {"trim_padding": True}


def texts(name, count=150, longest=40):
    rng = random.Random(name)
    return [f"{name}{number}".ljust(int(longest ** rng.random()), ".") for number in range(count)]


def text(name="a", **options):
    return Text(f"{name}.jsonl", **options)


def qa(**options):
    return QA("qa.jsonl", sep_token="<sep>", **options)


@pytest.fixture(autouse=True)
def files():
    for name in "ab":
        jsonl(f"{name}.jsonl", ({"text": text} for text in texts(name)))
    jsonl("held.jsonl", ({"text": text} for text in texts("a")[::30]))
    jsonl("qa.jsonl", ({"question": "q", "answer": text} for text in texts("q", 70, 28)))
    sides = zip(texts("c", 70, 22), texts("r", 70, 22))
    jsonl("pairs.jsonl", ({"prompt": "p", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides))
    llmc("ids.bin", [token for text in texts("s") for token in [*text.encode(), EOS]])


KINDS = {
    "packed": lambda: (text(pack=True), {}),
    "masked": lambda: (text(val_path="held.jsonl"), ISOLATED),
    "no index": lambda: (Shards("ids.bin", eos_id=EOS), ISOLATED),
    "divided": lambda: (text(), ISOLATED | {"phases": [{"after_tokens": 0, "seq_len": 8}, {"after_tokens": 900}]}),
    "stream": lambda: (Text(["a.jsonl", "b.jsonl"], stream=True, shuffle_shards=1, pack=True), {"max_tokens": 9000}),
    "mix": lambda: (
        Mix({"windows": text(), "qa": qa(pack=True)}),
        {"tokenizer": byte_tokenizer(), "skip": [{"step": 2, "steps": 1}]},
    ),
    "padded": lambda: (qa(), {}),
    "trimmed": lambda: (qa(), TRIMMED),
    "pairs": lambda: (Pairs("pairs.jsonl", chat_template=PLAIN_CHAT), TRIMMED),
    "trees": lambda: (Pairs("pairs.jsonl", chat_template=PLAIN_CHAT, pack=True, share_prefixes=True), {"seq_len": 56}),
}


def made(kind, **options):
    source, of_kind = KINDS[kind]()
    return module(source, **{"seq_len": SEQ_LEN, "shuffle": True} | of_kind | options)


def lines(batch):
    """Each line's inputs and targets, without the padding."""
    is_real = ~batch["padding_mask"] if "padding_mask" in batch else torch.ones_like(batch["targets"], dtype=bool)
    return [
        (tuple(inputs[real].tolist()), tuple(targets[real].tolist()))
        for inputs, targets, real in zip(batch["input_ids"], batch["targets"], is_real)
    ]


def attention(batch):
    positions = batch.get("position_ids", torch.arange(batch["targets"].shape[1])) + 1
    return (positions * ~batch.get("padding_mask", torch.zeros_like(batch["targets"], dtype=bool))).sum(1)


def leg(kind, state, ranks, accumulate, count, pause=None, **options):
    """So many batches of each rank by step, as [step][batch][rank], and rank 0's module. A loop is left at `pause`."""
    steps = collections.defaultdict(lambda: collections.defaultdict(list))
    modules = [made(kind, **options) for _ in range(ranks)]
    for rank, data in enumerate(modules):
        if state:
            data.load_state_dict(state)
        data.setup("fit", rank=rank, world_size=ranks, accumulate=accumulate)
        loader = data.train_dataloader()
        batches = itertools.chain(itertools.islice(loader, pause or 0), loader, loader, loader)
        for number in range(count):
            step = data.feed.run.cursor.step
            if (batch := next(batches, None)) is not None:
                steps[step][number].append(batch)
    return {step: list(batches.values()) for step, batches in steps.items()}, modules[0]


def contents(step):
    batches = [batch for by_rank in step for batch in by_rank]
    return sorted(line for batch in batches for line in lines(batch)), {batch["loss_divisor"] for batch in batches}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_is_stopped_anywhere_has_the_same_steps_and_traces_them(kind, seed):
    rng, state, plain_state, trained = random.Random(f"{kind}{seed}"), None, None, {}
    for balance in (True, seed > 0, True):
        ranks, accumulate, count = rng.randint(1, 3), rng.randint(2, 4), rng.randint(5, 14)
        shape = {"batch_size": rng.randint(1, 2), "pause": rng.randint(1, 4)}
        found, data = leg(kind, state, ranks, accumulate, count, balance=balance, **shape)
        expected, plain_data = leg(kind, plain_state, ranks, accumulate, count, **shape)
        state, plain_state = data.state_dict(), plain_data.state_dict()
        assert state["cursor"] == plain_state["cursor"]
        for step in (step for step in found if step < state["cursor"]["step"]):  # the resume repeats an unfinished one
            assert contents(found[step]) == contents(expected[step])
            trained[step] = found[step]
    assert list(trained) == list(range(state["cursor"]["step"]))
    for step, batches in trained.items():
        traced = collections.defaultdict(list)
        for row in made(kind).trace(step, state):
            traced[row.batch, row.rank] += [target for target in row.targets if target >= 0]
        for number, by_rank in enumerate(batches):
            for rank, batch in enumerate(by_rank):
                targets = batch["targets"]
                if kind == "pairs":  # a batch has its chosen sides first
                    targets = torch.stack(targets.chunk(2), 1)
                assert traced[number, rank] == targets[targets >= 0].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_the_slowest_rank_has_less_to_do(kind):
    def slowest(balance):
        steps, _ = leg(kind, None, 3, 3, 6, batch_size=2, balance=balance)
        cost = (lambda batch: batch["targets"].numel()) if kind in ("trimmed", "pairs") else attention
        return sum(
            max(sum(int(torch.as_tensor(cost(batch)).sum()) for batch in batches) for batches in zip(*step))
            for step in steps.values()
        )

    assert slowest(True) < 0.97 * slowest(False)


@pytest.mark.parametrize("kind", ["packed", "masked", "no index", "stream", "padded", "pairs", "trees"])
def test_a_rows_cost_is_that_of_its_batch(kind, monkeypatch):
    monkeypatch.setattr("lm_datamodule.rows.windows._STEP_TOKENS", 3 * SEQ_LEN)
    data = made(kind, shuffle=False)
    expected = torch.cat([attention(batch) for batch in itertools.islice(data.train_dataloader(), 40)])
    rows = np.arange(min(40, data.feed.data.epoch_rows))
    assert data.feed.data.rows("train").attention_pairs(rows).tolist() == expected.tolist()


@pytest.mark.parametrize("ranks", [8, 64])
def test_long_tailed_costs_come_near_the_bound(ranks):
    for costs in np.random.default_rng(0).lognormal(18, 0.9, (50, ranks * 4)).clip(max=2**29).astype(np.int64):
        dealt, ordered = deal(costs, ranks, 1, "attention"), np.sort(costs)
        assert sorted(dealt.ravel()) == list(range(len(costs)))
        bound = max(costs.sum() / ranks, ordered[-1] + ordered[:3].sum())
        assert rank_costs(costs[dealt], "attention").max() < 1.1 * bound


def test_trimmed_rows_share_a_batch_with_their_like():
    lengths = np.array([1, 9, 5, 2, 6, 8, 4, 3])
    assert lengths[deal(lengths, 2, 2, "length")].tolist() == [[[9, 8], [6, 5]], [[2, 1], [4, 3]]]


def test_workers_and_small_blocks_give_the_same_batches(monkeypatch):
    def batches(**options):
        (data := made("mix", balance=True, **options)).setup("fit", rank=1, world_size=2, accumulate=3)
        return plain(data.train_dataloader())

    expected = batches()
    monkeypatch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 16 * SEQ_LEN)
    assert batches(num_workers=1) == expected


def test_a_step_with_a_source_that_has_left_is_traced_without_places():
    _, data = leg("mix", None, 2, 2, 4, balance=True)
    later = module(Mix({"qa": qa(pack=True)}), seq_len=SEQ_LEN, shuffle=True, tokenizer=byte_tokenizer())
    traced = later.trace(0, data.state_dict())
    assert {(row.source, row.batch, row.rank) for row in traced} == {("windows", None, None), ("qa", None, None)}


class Table(LightningModule):
    """Its weights depend on each step's targets, and not on which rank or batch has them."""

    def __init__(self):
        super().__init__()
        self.values, self.attention = torch.nn.Parameter(torch.zeros(260, dtype=torch.float64)), 0

    def training_step(self, batch):
        self.attention += int(attention(batch).sum())
        errors = self.values[batch["input_ids"]] - batch["targets"]
        return errors[batch["targets"] >= 0].square().sum() / batch["loss_divisor"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)


class SaveInsideAStep(Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if (trainer.current_epoch, index) == (0, 5):
            trainer.save_checkpoint("inside.ckpt")


def _train_on_two_ranks():
    options = {"max_epochs": 2, "accumulate_grad_batches": 4, "limit_train_batches": 10}  # the last step is short
    in_order = fit(made("packed", batch_size=2), model=Table(), **options)
    balanced = fit(made("packed", batch_size=2, balance=True), model=Table(), callbacks=[SaveInsideAStep()], **options)
    return [(model.values.tolist(), model.attention) for model in (in_order, balanced)]


def test_two_ranks_train_the_same_weights_and_resume_on_one():
    (weights, first), (balanced, first_balanced) = (results := on_ranks(2, _train_on_two_ranks))[0]
    (_, second), (_, second_balanced) = results[1]
    assert balanced == pytest.approx(weights, abs=1e-9) and abs(first_balanced - second_balanced) < abs(first - second)
    for balance in (False, True):
        data = made("packed", batch_size=4, balance=balance)
        resumed = fit(
            data, "inside.ckpt", model=Table(), max_epochs=2, accumulate_grad_batches=4, limit_train_batches=10
        )
        assert resumed.values.tolist() == pytest.approx(weights, abs=1e-9)


def test_the_accumulation_may_change_only_between_epochs():
    class Change(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.accumulate_grad_batches = 3

    def weights(balance, callback):
        data = made("trimmed", batch_size=4, balance=balance)
        return fit(data, model=Table(), max_epochs=2, callbacks=[callback]).values.tolist()

    in_order, balanced = (weights(balance, GradientAccumulationScheduler({0: 2, 1: 5})) for balance in (False, True))
    assert balanced == pytest.approx(in_order, abs=1e-9)
    with pytest.raises(ConfigError, match="Change it in on_train_epoch_start"):
        weights(True, Change())


def test_a_manual_optimizer_must_wait_for_the_whole_step():
    class Manual(Table):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch))
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    (data := made("packed", balance=True)).setup("fit", accumulate=2)
    fit(data, model=Manual(), max_steps=4)
    (data := made("packed", balance=True)).setup("fit", accumulate=4)
    with pytest.raises(ConfigError, match="Step after every N batches"):
        fit(data, model=Manual(), max_steps=4)


def test_a_step_that_has_begun_keeps_its_shape():
    _, data = leg("packed", None, 1, 3, 4, balance=True)
    data.batch_size = 2
    with pytest.raises(ConfigError, match="must end with the ranks, batch_size and accumulation that it began with"):
        next(iter(data.train_dataloader()))
    data.load_state_dict(data.state_dict())
    assert len(next(iter(data.train_dataloader()))["targets"]) == 2


def test_what_cannot_work_is_refused():
    with pytest.raises(ConfigError, match="plain windows all cost the same"):
        module(counting(100), balance=True)
    with pytest.raises(ConfigError, match="no loss_divisor"):
        made("trimmed", balance=True, batch_format="tuple")
    theirs = []
    check_agreement(made("packed").feed.data, 1, 1, lambda numbers: theirs.append(numbers) or theirs)
    with pytest.raises(DataError, match="they differ in balance"):
        check_agreement(made("packed", balance=True).feed.data, 1, 1, lambda numbers: [*theirs, numbers])


def test_inspect_shows_what_the_batches_cost(capsys):
    source = ["data=shards", "data.source.path=ids.bin", f"data.source.eos_id={EOS}", "data.val_fraction=0"]
    words = ["inspect", *source, f"data.seq_len={SEQ_LEN}", "data.batch_size=2", "--ranks", "4", "--rows", "0"]
    main([*words, "data.isolate_documents=true", "trainer.accumulate_grad_batches=2"])
    shown = re.search(r"over (\d+) steps: (\S+) times .* and (\S+) with it", capsys.readouterr().out)
    for balance, figure in ((False, shown[2]), (True, shown[3])):
        steps, _ = leg("no index", None, 4, 2, 2 * int(shown[1]), batch_size=2, balance=balance)
        costs = np.array([[[attention(batch).sum() for batch in ranks] for ranks in step] for step in steps.values()])
        assert figure == f"{costs.sum(1).max(1).sum() * 4 / costs.sum():.2f}"
    main(words)
    assert "slowest" not in capsys.readouterr().out
