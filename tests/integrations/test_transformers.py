"""TransformersTrainer, against unbroken runs and against one large batch."""

import os

import numpy as np
import pytest
import torch
import transformers

from lm_datamodule import QA, ConfigError, LMDataModule, ResumeError, Text, TransformersTrainer
from tests.loading.test_loss_divisor import Tiny, data_of, files, large_batches  # noqa: F401
from tests.support import PROSE, byte_tokenizer, module, rows, write
from tests.training import on_ranks

SGD = {"optim": "sgd", "learning_rate": 0.2, "lr_scheduler_type": "constant", "max_grad_norm": 0}
KINDS = [("padded", "hf"), ("packed", "hf"), ("packed", "dict"), ("mix", "dict")]


class Watched(TransformersTrainer):
    def training_step(self, model, inputs, *more):
        self.seen = [*getattr(self, "seen", []), (self.state.global_step, inputs["input_ids"].tolist())]
        return super().training_step(model, inputs, *more)


def trainer_of(data, model=None, folder="out", callbacks=None, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, **quiet | options)
    return Watched(model or Tiny().model, args, data=data, callbacks=callbacks)


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]).numpy()


def _large_steps(ranks):
    found = []
    for name, batch_format in KINDS:
        data = data_of(name, 6 // ranks, batch_format)
        trainer = trainer_of(data, num_train_epochs=2, gradient_accumulation_steps=3, **SGD)
        trainer.train()
        found.append(weights(trainer))
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_steps_are_those_of_one_large_batch(ranks):
    for (name, _), found in zip(KINDS, on_ranks(ranks, _large_steps, ranks)[0]):
        assert np.abs(found - large_batches(name, 6, 3)[0]).max() < 2e-6, name


def _runs(ranks, checkpoints, folder="out"):
    """Three epochs of four steps, of which the last is short, with AdamW and a falling learning rate."""
    # On several CPU ranks, transformers 5.16 loads its optimizer onto "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    found = []
    for checkpoint in checkpoints:
        options = {"num_train_epochs": 3, "gradient_accumulation_steps": 3, "learning_rate": 0.01, "logging_steps": 1}
        saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": 1}
        trainer = trainer_of(data_of("padded", 6 // ranks, "hf"), folder=folder, **options | saving)
        trainer.train(checkpoint)
        epochs = [log["epoch"] for log in trainer.state.log_history if "loss" in log]
        found.append((weights(trainer), getattr(trainer, "seen", []), epochs))
    return found


def global_batches(ranks, run):
    return [(own[0][0], [row for _, rows in own for row in rows]) for own in zip(*(rank[run][1] for rank in ranks))]


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 1)])
def test_it_resumes_in_mid_epoch_and_at_an_epochs_edge_with_nothing_replayed(before, after):
    unbroken, steps = on_ranks(before, _runs, before, [None]), [1, 3, 4, 6, 8, 12]
    resumed = on_ranks(after, _runs, after, [f"out/checkpoint-{step}" for step in steps])
    expected, _, epochs = unbroken[0][0]
    assert len(global_batches(unbroken, 0)) == 33 and epochs[:5] == pytest.approx([3 / 11, 6 / 11, 9 / 11, 1, 14 / 11])
    for run, step in enumerate(steps):
        assert global_batches(resumed, run) == [batch for batch in global_batches(unbroken, 0) if batch[0] >= step]
        assert np.abs(resumed[0][run][0] - expected).max() <= (0 if before == after else 1e-5)
        assert resumed[0][run][2] == epochs
    traced = data_of("padded", 1, "hf").trace(3, "out/checkpoint-12")
    assert [row.input_ids for row in traced] == [
        row for at, own in global_batches(unbroken, 0) if at == 3 for row in own
    ]


@pytest.mark.parametrize("limit", [{"num_train_epochs": 3}, {"max_steps": 20}])
def test_another_batch_size_goes_on_from_the_same_row(limit):
    data = data_of("padded", 1, "hf")
    first, second, third = (rows(data.train_dataloader()) for _ in range(3))
    trainer_of(data_of("padded", 33, "hf"), max_steps=3, save_strategy="steps").train()
    trainer = trainer_of(data_of("padded", 3, "hf"), gradient_accumulation_steps=2, **limit)
    trainer.train(resume_from_checkpoint=True)
    assert [row for _, own in trainer.seen for row in own] == second[33:] + third and first != second
    assert trainer.state.global_step == trainer.state.max_steps == 20


def test_a_resume_with_no_batch_left_in_its_epoch_goes_on_with_the_next():
    data = data_of("padded", 1, "hf")
    _, second = (rows(data.train_dataloader()) for _ in range(2))
    trainer_of(data_of("padded", 6, "hf"), max_steps=10, save_strategy="steps").train()
    (trainer := trainer_of(data_of("padded", 22, "hf"), max_steps=13)).train(True)
    assert [row for _, own in trainer.seen for row in own] == second and trainer.state.global_step == 13


def test_a_callback_may_look_at_the_loader():
    class Looks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            next(iter(train_dataloader))

        on_train_begin = on_step_end

    plain, watched = (trainer_of(data_of("padded", 6, "hf"), callbacks=own, max_steps=14) for own in ([], [Looks()]))
    plain.train(), watched.train()
    assert watched.seen == plain.seen and len(plain.seen) == 14


def test_a_checkpoint_from_before_an_update_goes_back_to_that_step():
    class OnASignal(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                unbroken._save_checkpoint(unbroken.model, None)

    (unbroken := trainer_of(data_of("packed", 2, "hf"), callbacks=[OnASignal()], max_steps=5)).train()
    (resumed := trainer_of(data_of("packed", 2, "hf"), max_steps=5)).train("out/checkpoint-2")
    assert resumed.seen == unbroken.seen[2:] and (weights(resumed) == weights(unbroken)).all()


def test_other_data_or_no_data_state_is_refused_unless_it_may_restart():
    def made(**options):
        source = QA("a.jsonl")
        return LMDataModule(source, seq_len=16, batch_size=6, tokenizer=byte_tokenizer(), batch_format="hf", **options)

    (first := trainer_of(made(), max_steps=2, save_strategy="steps")).train()
    with pytest.raises(ResumeError, match="seed was 0"):
        trainer_of(made(seed=1), max_steps=4).train(True)
    with pytest.raises(ResumeError, match="out/typo cannot be loaded.*Check the path"):
        trainer_of(made(), max_steps=4).train("out/typo")
    os.remove("out/checkpoint-2/data_state.json")
    with pytest.raises(ResumeError, match="has no data_state.json"):
        trainer_of(made(), max_steps=4).train(True)
    with pytest.warns(UserWarning, match="starts afresh"):
        (restarted := trainer_of(made(on_change="restart"), max_steps=4)).train(True)
    assert restarted.seen == [(step + 2, rows) for step, rows in first.seen]


def held_out(batch_size):
    options = {"tokenizer": byte_tokenizer(), "batch_format": "hf", "val_fraction": 0.3, "test_fraction": 0.2}
    return LMDataModule(QA("a.jsonl"), seq_len=16, batch_size=batch_size, **options)


def _evaluated():
    trainer = trainer_of(held_out(4), eval_strategy="steps", eval_steps=1, max_steps=1, learning_rate=0)
    trainer.train()
    during = next(log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)
    return [during, trainer.evaluate()["eval_loss"], trainer.evaluate("test", metric_key_prefix="test")["test_loss"]]


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_evaluates_the_true_mean(ranks):
    data, model = held_out(99), Tiny().model
    val, test = (model(**batch).loss.item() for batch in (*data.val_dataloader(), *data.test_dataloader()))
    assert on_ranks(ranks, _evaluated) == [pytest.approx([val, val, test], rel=1e-6)] * ranks


def test_what_cannot_work_is_refused_before_any_step():
    with pytest.raises(ConfigError, match='takes "dict" or "hf" batches'):
        trainer_of(data_of("padded", 2, "tuple"))
    with pytest.raises(ConfigError, match='compute_metrics needs the logits.*batch_format="hf"'):
        TransformersTrainer(Tiny().model, data=data_of("padded", 2), compute_metrics=dict)
    with pytest.raises(ConfigError, match="tokenizer to the model's own"):
        trainer_of(LMDataModule(QA("a.jsonl"), seq_len=16))
    with pytest.raises(ConfigError, match="per_device_train_batch_size=4"):
        trainer_of(data_of("padded", 2, "hf"), per_device_train_batch_size=4)
    with pytest.raises(ConfigError, match="label_smoothing_factor"):
        trainer_of(data_of("padded", 2, "hf"), label_smoothing_factor=0.1)
    with pytest.raises(ConfigError, match="no val split"):
        (trainer := trainer_of(data_of("padded", 2, "hf"), eval_strategy="epoch")).train()
    assert trainer.state.global_step == 0
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=260, hidden_size=8, n_head=1, n_layer=1))
    with pytest.raises(ConfigError, match="BloomForCausalLM lets"):
        trainer_of(data_of("packed", 2, "hf"), bloom).train()


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ({"max_tokens": 900}, {"num_train_epochs": 5}),
        ({"max_tokens": 900}, {"max_steps": 99}),
        ({}, {"num_train_epochs": 2}),
    ],
)
def test_it_follows_a_plan_and_knows_its_steps(plan, options):
    def data():
        phases = [{"after_tokens": 0, "seq_len": 4, "batch_size": 4}, {"after_tokens": 150}]
        source, skip = Text(write("a.txt", PROSE[:700])), [{"step": 3, "steps": 2}]
        made = module(source, seq_len=16, batch_size=2, batch_format="hf", phases=phases, skip=skip, **plan)
        made.setup("fit", accumulate=2)
        return made

    loader = data().train_dataloader()
    expected = [batch["input_ids"].tolist() for _ in range(2) for batch in loader]
    options |= {"gradient_accumulation_steps": 2, "learning_rate": 0.01}
    (unbroken := trainer_of(data(), save_strategy="steps", save_steps=3, **options)).train()
    assert [batch for _, batch in unbroken.seen] == expected
    assert unbroken.state.global_step == unbroken.state.max_steps == unbroken.seen[-1][0] + 1
    for step in (3, 6, 15):
        (resumed := trainer_of(data(), **options)).train(f"out/checkpoint-{step}")
        assert resumed.seen == [own for own in unbroken.seen if own[0] >= step]
        assert np.array_equal(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("method", ["_run_epoch", "_init_training_state", "_save_checkpoint", "get_batch_samples"])
def test_a_release_that_no_longer_calls_an_overridden_method_fails_loudly(method, monkeypatch):
    monkeypatch.delattr(TransformersTrainer, method)  # as if the Trainer now went another way
    trainer = trainer_of(data_of("padded", 6, "hf"), max_steps=4, save_strategy="steps", save_steps=1)
    with pytest.raises(ConfigError, match=f"{method} is not called"):
        trainer.train()
    assert trainer.state.global_step == (method == "_save_checkpoint")
    monkeypatch.delattr(transformers.Trainer, method)
    with pytest.raises(ConfigError, match=f"{method} is not called.*transformers {transformers.__version__}"):
        trainer_of(data_of("padded", 6, "hf"))


def test_a_subclass_that_takes_other_batches_than_are_counted_fails_loudly():
    class Greedy(TransformersTrainer):
        def get_batch_samples(self, batches, *arguments):
            found = super().get_batch_samples(batches, *arguments)
            next(batches)
            return found

    args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], max_steps=3)
    with pytest.raises(ConfigError, match="has made one step, and the data 2"):
        Greedy(Tiny().model, args, data=data_of("padded", 6, "hf")).train()
