"""Budgets, phases, skips and caps under a real Trainer."""

import contextlib
import copy
import os
import pickle
import signal

import pytest
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint

from lm_datamodule import QA, ConfigError, LMDataModule, Mix, ResumeError, Text
from tests.resume.test_resume import SaveEverywhere, assert_continues
from tests.support import byte_tokenizer, counting, firsts, jsonl, module, write
from tests.training import Recorder, fit, forbid_warnings, on_ranks, trainer

PHASES = [
    {"after_tokens": 0, "seq_len": 2, "batch_size": 4},
    {"after_tokens": 40, "seq_len": 4},
    {"after_tokens": 120},
]
SKIP = [{"step": 3, "steps": 2}]


@pytest.fixture(autouse=True)
def no_warnings():
    forbid_warnings()


def single(rows=23, **options):
    source = counting(8 * rows + 1, val_path=counting(17, first=5000).path)
    return LMDataModule(source, **{"seq_len": 8, "batch_size": 2} | options)


def mix(max_passes=None, **options):
    sources = {"a": counting(81, val_path=counting(17, first=5000).path), "b": counting(105, first=1000)}
    phases = [{"after_tokens": 100, "weights": {"a": 1, "b": 3}}]
    source = Mix(sources, weights={"a": 2, "b": 1}, phases=phases, max_passes=max_passes)
    return LMDataModule(source, **{"seq_len": 8, "batch_size": 2, "val_fraction": 0} | options)


class Planner(Recorder):
    """Notes what the Trainer expects of the run and of each epoch, and when it validates."""

    def configure_optimizers(self):
        self.estimate, self.lengths, self.validated = self.trainer.estimated_stepping_batches, {}, []
        return super().configure_optimizers()

    def on_train_epoch_start(self):
        assert self.trainer.num_training_batches <= len(self.trainer.train_dataloader)
        self.lengths[self.current_epoch] = self.trainer.num_training_batches

    def on_validation_start(self):
        self.validated += [] if self.trainer.sanity_checking else [self.seen[-1][:2]]


@pytest.mark.parametrize(
    ("make", "plan", "options"),
    [
        (single, {"max_tokens": 300, "phases": PHASES, "skip": SKIP}, {"max_epochs": 1, "val_check_interval": 4}),
        (single, {"max_tokens": 300, "phases": PHASES}, {"max_epochs": -1, "accumulate_grad_batches": 3}),
        (single, {"phases": PHASES, "skip": SKIP}, {"max_epochs": 3}),
        (single, {"skip": [{"step": 4, "steps": 17}]}, {"max_epochs": 3, "accumulate_grad_batches": 2}),
        (single, {"phases": PHASES, "skip": SKIP}, {"max_epochs": 3, "limit_train_batches": 5}),
        (mix, {"max_tokens": 250, "phases": PHASES, "skip": SKIP, "max_passes": {"a": 1}}, {"max_epochs": 7}),
        (mix, {"phases": PHASES, "skip": SKIP}, {"max_epochs": 2, "accumulate_grad_batches": 2}),
        (mix, {"max_passes": 1.5}, {"max_epochs": 9}),
    ],
)
def test_every_checkpoint_of_a_plan_resumes_exactly_and_the_trainer_knows_its_length(make, plan, options):
    saver, data = SaveEverywhere(), make(**plan)
    unbroken = fit(data, model=Planner(), callbacks=[saver], **options)
    assert unbroken.estimate == unbroken.seen[-1][2] + 1
    assert [seen[:2] for seen in unbroken.seen] == [
        (e, i) for e, count in unbroken.lengths.items() for i in range(count)
    ]
    interval = options.get("val_check_interval")
    assert unbroken.validated == [
        (epoch, index) for epoch, index, *_ in unbroken.seen if (index + 1) % (interval or unbroken.lengths[epoch]) == 0
    ]
    assert data.tokens_seen == sum(len(line) for batch in unbroken.inputs for line in batch)
    for path, step in saver.saved:
        resumed = fit(make(**plan), path, model=Planner(), **options)
        assert_continues(unbroken, resumed, step)
        assert resumed.estimate == unbroken.estimate
    for step in range(unbroken.estimate):
        fed = [line for seen, batch in zip(unbroken.seen, unbroken.inputs) if seen[2] == step for line in batch]
        assert [row.input_ids for row in data.trace(step)] == fed
        assert [row.input_ids for row in make(**plan).trace(step, saver.saved[2][0])] == fed


def ids_of(model):
    return [id for batch in model.inputs for line in batch for id in line]


def test_phases_hand_out_the_same_tokens_in_the_same_order():
    model = fit(single(max_tokens=184, phases=PHASES), max_epochs=1)
    assert [(len(batch), len(batch[0])) for batch in model.inputs] == [(4, 2)] * 5 + [(4, 4)] * 5 + [(2, 8)] * 4
    plain = fit(single(batch_size=1), max_epochs=1)
    assert ids_of(model) == ids_of(plain)


def test_a_budget_that_is_raised_after_its_last_step_goes_on_in_the_same_epoch():
    unbroken = fit(single(max_tokens=500), max_epochs=1)
    assert len(unbroken.seen) == 32
    fit(single(max_tokens=200), save="a.ckpt", max_epochs=1)
    assert not fit(single(max_tokens=200), "a.ckpt", max_epochs=5).seen
    assert fit(single(max_tokens=500), "a.ckpt", max_epochs=1).seen == unbroken.seen[13:]


def test_a_budget_may_come_and_go_at_resume():
    orders = fit(single(batch_size=1), max_epochs=4).rows
    fit(single(), save="a.ckpt", max_steps=14)  # a row sits out the first epoch
    budgeted = fit(single(max_tokens=16 * 25), "a.ckpt", save="b.ckpt", max_epochs=1)
    assert budgeted.rows == orders[29:51] and {seen[0] for seen in budgeted.seen} == {1}
    assert fit(single(), "b.ckpt", max_steps=27).rows == orders[51:55]


def patched_parts(fitter):
    """All that a run may change in a Trainer and must put back."""
    loops = [fitter.fit_loop, fitter.fit_loop.epoch_loop, fitter.fit_loop.epoch_loop.val_loop, fitter.validate_loop]
    parts = [fitter, fitter.strategy, *loops, *(loop._results for loop in [*loops[1:], fitter.test_loop])]
    methods = [{name: value for name, value in vars(part).items() if hasattr(type(part), name)} for part in parts]
    return type(fitter), fitter.max_epochs, methods, [name for name in vars(fitter) if "lm_datamodule" in name]


@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_left_as_it_was_and_a_users_own_hook_runs_and_stays(fails):
    fitter, calls = trainer(max_epochs=7), []
    fitter.strategy.on_train_batch_start = lambda batch, index: calls.append(1 / (index != 2 or not fails))
    before, data = patched_parts(fitter), LMDataModule(counting(185), seq_len=8, val_fraction=0, max_tokens=256)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        fitter.fit(Recorder(), data)
    assert patched_parts(fitter) == before and len(calls) == (2 if fails else 4)
    assert not any(optimizer._optimizer_step_post_hooks for optimizer in fitter.optimizers)
    assert fitter.fit_loop.epoch_loop.val_loop._data_source.instance is data


def test_a_second_fit_goes_on_inside_the_budget():
    unbroken, data, model = fit(single(max_tokens=200), max_epochs=1), single(max_tokens=200), Recorder()
    fitter = trainer(max_steps=5)
    fitter.fit(model, data)
    fitter.fit_loop.epoch_loop.max_steps = 99
    fitter.fit(model, data)
    assert model.rows == unbroken.rows


class Copies(Recorder):
    def on_fit_start(self):
        data = self.trainer.datamodule
        assert type(pickle.loads(pickle.dumps(data)).trainer) is type(copy.deepcopy(data).trainer) is Trainer


def test_the_module_can_be_copied_during_a_plan():
    assert len(fit(single(max_tokens=40), model=Copies(), max_epochs=1).seen) == 3


def test_a_spike_is_passed_over_by_a_skip_that_is_added_at_resume():
    plain = fit(single(), max_epochs=1)
    for stop in (2, 3):
        fit(single(), save="a.ckpt", max_steps=stop)
        skipped = fit(single(skip=SKIP), "a.ckpt", save="b.ckpt", max_steps=6)
        assert skipped.inputs == plain.inputs[stop:3] + plain.inputs[5:8]
        assert [seen[1:3] for seen in skipped.seen] == [(step, step) for step in range(stop, 6)]
    for skip in (SKIP, None):
        assert fit(single(skip=skip), "b.ckpt", max_epochs=1).inputs == plain.inputs[8:]
    for late, past in [
        ({"step": 5, "steps": 1}, "trained on those rows"),
        ({"step": 3, "steps": 4}, "skipped 2 steps"),
    ]:
        with pytest.raises(ResumeError, match=f"from step 6 and has {past}"):
            fit(single(skip=[late]), "b.ckpt", max_epochs=1)


def test_a_skip_past_the_end_of_an_epoch_goes_on_in_the_next():
    plain = fit(single(), max_epochs=4)
    skipped = fit(single(skip=[{"step": 9, "steps": 15}]), max_epochs=3)
    assert skipped.inputs == plain.inputs[:9] + plain.inputs[24:]


def test_phases_may_be_edited_at_resume():
    fit(single(max_tokens=184, phases=PHASES), save="a.ckpt", max_steps=3)
    resumed = fit(single(max_tokens=184, phases=[{"after_tokens": 56, "batch_size": 4}]), "a.ckpt", max_epochs=1)
    assert [len(batch) for batch in resumed.inputs] == [2, 2, 4, 4, 4, 4]
    assert resumed.rows == fit(single(batch_size=1), max_epochs=1).rows[3:]


def test_the_accumulation_may_change_during_a_budget():
    scheduler = GradientAccumulationScheduler({0: 4})
    model = fit(data := single(max_tokens=200, phases=PHASES), callbacks=[scheduler], max_epochs=1)
    assert model.seen == fit(single(max_tokens=200, phases=PHASES), accumulate_grad_batches=4, max_epochs=1).seen
    assert data.state_dict()["cursor"]["step"] * 4 == len(model.seen)


class SetsBatchSize(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda trainer, *_: setattr(trainer.datamodule, "batch_size", 4 + trainer.current_epoch))


def test_a_batch_size_that_is_set_between_epochs_takes_effect():
    for hook, sizes in [("on_train_epoch_start", [4] * 5 + [5] * 4), ("on_train_epoch_end", [2] * 11 + [4] * 5)]:
        model = fit(single(), model=Planner(), callbacks=[SetsBatchSize(hook)], max_epochs=2)
        assert [len(batch) for batch in model.inputs] == sizes and len(model.validated) == 2


def test_a_batch_size_that_is_set_inside_an_epoch_is_refused_and_not_kept():
    with pytest.raises(ConfigError, match="set to 4 in the middle of an epoch.*phases="):
        fit(data := single(), callbacks=[SetsBatchSize("on_train_batch_end")], max_epochs=1)
    assert data.hparams["batch_size"] == 2
    with pytest.raises(ConfigError, match="phases set their own"):
        fit(single(phases=PHASES), callbacks=[SetsBatchSize("on_train_epoch_start")], max_epochs=1)


def annealed(**options):
    """Examples come in at 20 tokens, which is inside the second step."""
    examples = QA(jsonl("a.jsonl", [{"question": "q", "answer": "a"}] * 9))
    phases = [{"after_tokens": 20, "weights": {"text": 0, "qa": 1}}]
    source = Mix(
        {"text": Text(write("a.txt", "abc " * 99)), "qa": examples}, weights={"text": 1, "qa": 0}, phases=phases
    )
    return module(source, seq_len=8, batch_size=2, tokenizer=byte_tokenizer(), max_tokens=64, **options)


def test_examples_that_come_in_as_a_short_phase_ends_wait_for_whole_rows():
    data = annealed(phases=[{"after_tokens": 0, "seq_len": 4}, {"after_tokens": 20}])
    assert [batch["source_ids"].tolist() for batch in data.train_dataloader()] == [[0] * 4] * 2 + [[1] * 2] * 2
    with pytest.raises(ConfigError, match='seq_len=4, but in source "qa", rows are padded'):
        annealed(phases=[{"after_tokens": 0, "seq_len": 4}, {"after_tokens": 21}])


@pytest.mark.parametrize("num_workers", [0, 1])
def test_parts_of_isolated_windows_keep_their_targets_and_the_divisor(num_workers):
    def batches(rank, **options):
        source = Text(jsonl("a.jsonl", ({"text": "x" * (i % 7 + 1)} for i in range(40))))
        data = module(source, seq_len=8, stride=5, isolate_documents=True, num_workers=num_workers, **options)
        data.setup("fit", rank=rank, world_size=2, accumulate=2)
        return list(data.train_dataloader())

    whole = zip(*(batches(rank, batch_size=3) for rank in (0, 1)))
    divided = zip(*(batches(rank, phases=[{"after_tokens": 0, "seq_len": 2, "batch_size": 12}]) for rank in (0, 1)))
    for long, short in zip(whole, divided, strict=True):
        for a, b in zip(long, short):
            assert a["targets"].flatten().equal(b["targets"].flatten()) and a["loss_divisor"] == b["loss_divisor"]
            assert not b["position_ids"][:, 0].any() and b["position_ids"].shape == (12, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": [{"after_tokens": 0, "seq_len": 3}]}, "seq_len=3 must divide the module's seq_len=8"),
        ({"phases": [{"after_tokens": 0, "seq_len": 16}]}, "longest you may want"),
        ({"phases": [{"after_tokens": 99, "seq_len": 2, "batch_size": 6}]}, "batch_size a multiple of 4"),
        ({"phases": [{"after_tokens": 99, "batch_size": 24}]}, "give 23 rows"),
        ({"phases": [{"after_tokens": 0, "seqlen": 4}]}, r'phases\[0\] has no option "seqlen". Did you mean'),
        ({"phases": [{"after_tokens": 0, "batch_size": 0}]}, r"phases\[0\]: batch_size must be at least 1"),
        ({"phases": [{"seq_len": 4}]}, "needs after_tokens"),
        ({"skip": [{"step": 1}]}, r"skip\[0\] needs step and steps"),
        ({"skip": SKIP * 2}, "step 3 twice"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_step_0(options, message):
    model = Recorder()
    with pytest.raises(ConfigError, match=message):
        fit(single(**options), model=model, max_epochs=1)
    assert not model.seen


def test_a_budget_that_the_caps_cannot_fill_is_refused_with_one_that_they_can():
    with pytest.raises(ConfigError, match="run out after 176 tokens. Either set max_tokens=176 or less"):
        fit(mix(max_passes=1, max_tokens=177), max_epochs=1)
    assert len(set(fit(mix(max_passes=1, max_tokens=176), max_epochs=1).rows)) == 22


def test_a_plain_loop_ends_with_its_budget():
    data = single(max_tokens=100)
    assert (len(firsts(data.train_dataloader())), data.epoch, data.tokens_seen) == (14, 1, 112)
    assert not list(data.train_dataloader())


class Killed(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 8:
            os.kill(os.getpid(), signal.SIGKILL)


def _planned_run(ckpt_path, is_killed):
    """A rank trains in a child, so that it can be killed outright and still report."""
    if is_killed and (child := os.fork()):
        return os.waitpid(child, 0)[1]
    phases = [{**PHASES[0], "batch_size": 2}, {**PHASES[1], "after_tokens": 32}, {"after_tokens": 160}]
    data = mix(max_tokens=400, phases=phases, skip=[{"step": 7, "steps": 3}], batch_size=1, max_passes={"a": 2})
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    callbacks = {"callbacks": [saver, Killed()], "enable_checkpointing": True} if is_killed else {}
    model = fit(data, ckpt_path, max_epochs=1, accumulate_grad_batches=2, **callbacks)
    return model.weight.tolist(), {len(batch[0]) for batch in model.inputs}, data.tokens_seen


def test_two_ranks_through_phases_a_kill_and_a_skip_end_with_the_weights_of_an_unbroken_run():
    unbroken = on_ranks(2, _planned_run, None, False)
    assert unbroken[0][1:] == ({2, 4, 8}, 416)
    assert all(on_ranks(2, _planned_run, None, True))
    assert [found[0] for found in on_ranks(2, _planned_run, "saved/step=3.ckpt", False)] == [unbroken[0][0]] * 2
