"""The run counts the batches that really train, or says that it cannot."""

import itertools

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from lm_datamodule import ConfigError, LMDataModule
from tests.integrations.test_plans import Planner, single
from tests.loading.test_loss_divisor import Tiny, data_of, files, large_batches  # noqa: F401
from tests.resume.test_resume import SaveEverywhere, assert_continues
from tests.support import counting
from tests.training import Recorder, fit, trainer


def wrapped(wrap):
    class Wrapped(LMDataModule):
        def train_dataloader(self):
            return wrap(super().train_dataloader())

    return Wrapped(counting(4 * 24 + 1), seq_len=4, batch_size=2, val_fraction=0)


class Unsized:
    def __init__(self, loader, change=iter):
        self.loader, self.change = loader, change

    def __iter__(self):
        return self.change(self.loader)


class Sized(Unsized):
    def __len__(self):
        return len(self.loader)


def one_ahead(loader):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))


@pytest.mark.parametrize(
    ("wrap", "trained"),
    [
        (lambda loader: map(dict, loader), 0),
        (Unsized, 0),
        (lambda loader: DataLoader(list(loader), batch_size=None), 0),
        (lambda loader: Sized(loader, lambda batches: itertools.islice(batches, 1, None)), 0),
        (lambda loader: Sized(loader, lambda batches: itertools.islice(batches, 0, None, 2)), 1),
        (lambda loader: Sized(loader, lambda batches: (batch for batch in batches for _ in range(2))), 1),
        (lambda loader: Sized(loader, lambda batches: reversed(list(batches))), 0),
    ],
)
def test_a_wrapper_that_hides_drops_repeats_or_reorders_batches_is_refused_at_once(wrap, trained):
    with pytest.raises(ConfigError, match="must have a __len__.*on_before_batch_transfer"):
        fit(wrapped(wrap), model=(model := Recorder()), max_epochs=2)
    assert len(model.seen) == trained


@pytest.mark.parametrize("change", [lambda batches: map(dict, batches), one_ahead])
def test_a_wrapper_that_keeps_the_length_and_the_order_resumes_exactly(change):
    def data():
        return wrapped(lambda loader: Sized(loader, change))

    unbroken = fit(counted := data(), callbacks=[saver := SaveEverywhere()], max_epochs=2)
    assert counted.tokens_seen == 2 * 24 * 4
    for path, step in saver.saved[::7]:
        assert_continues(unbroken, fit(data(), path, max_epochs=2), step)


class TakesBatches(Recorder):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def training_step(self, dataloader_iter):
        return sum(super(TakesBatches, self).training_step(*next(dataloader_iter)[:2]) for _ in range(self.count))


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_may_take_one_batch_from_dataloader_iter_and_no_more():
    fit(single(), save="a.ckpt", model=TakesBatches(1), max_steps=5)
    assert fit(single(), "a.ckpt", model=TakesBatches(1), max_epochs=2).rows == fit(single(), max_epochs=2).rows[10:]
    with pytest.raises(ConfigError, match="exactly one batch from dataloader_iter"):
        (fitter := trainer(max_steps=1)).fit(TakesBatches(2), single())
    assert fitter.global_step == 0


class ByHand:
    """Manual optimization, which steps after every third batch and at the end of an epoch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        arguments = (batch, batch_idx) if isinstance(self, Recorder) else (batch,)
        self.manual_backward(super().training_step(*arguments) / 3)
        if batch_idx % 3 == 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


class RecordsByHand(ByHand, Recorder):
    pass


class TinyByHand(ByHand, Tiny):
    pass


@pytest.mark.parametrize("told", [None, 3])
def test_every_checkpoint_of_accumulation_by_hand_resumes_exactly(told):
    def data():
        (made := single()).setup("fit", accumulate=told)
        return made

    unbroken = fit(data(), model=RecordsByHand(), callbacks=[saver := SaveEverywhere()], max_epochs=2)
    for path, step in saver.saved:
        assert_continues(unbroken, fit(data(), path, model=RecordsByHand(), max_epochs=2), step)


def test_accumulation_by_hand_of_masked_rows_has_to_be_declared():
    with pytest.raises(ConfigError, match=r'data.setup\("fit", accumulate=N\)'):
        (fitter := trainer(max_epochs=2)).fit(TinyByHand(), data_of("padded", 6))
    assert fitter.global_step == 0
    (data := data_of("padded", 6)).setup("fit", accumulate=3)
    trainer(max_epochs=2).fit(model := TinyByHand(), data)
    assert abs(model.weights() - large_batches("padded", 6, 3)[0]).max() < 2e-6


class SetsAccumulation(Callback):
    def on_train_epoch_start(self, trainer, _):
        trainer.accumulate_grad_batches = 4 - trainer.current_epoch


@pytest.mark.parametrize("plan", [{}, {"max_tokens": 16 * 24}])
@pytest.mark.parametrize("make", [lambda: GradientAccumulationScheduler({0: 4, 1: 3}), SetsAccumulation])
def test_an_accumulation_that_a_callback_has_set_holds_after_a_resume(make, plan):
    unbroken = fit(single(**plan), callbacks=[make(), saver := SaveEverywhere()], max_epochs=2)
    for path, step in saver.saved[3::3]:
        assert_continues(unbroken, fit(single(**plan), path, callbacks=[make()], max_epochs=2), step)


def test_the_trainer_knows_the_steps_of_a_scheduled_budget_and_the_scheduler_may_be_taken_out():
    def run(*arguments, **options):
        return fit(single(max_tokens=16 * 24), *arguments, model=Planner(), **options)

    scheduled = {"callbacks": [GradientAccumulationScheduler({0: 4})], "max_epochs": 1}
    assert run(**scheduled).estimate == 6
    fit(single(max_tokens=16 * 24), save="a.ckpt", max_steps=2, **scheduled)
    assert run("a.ckpt", **scheduled).estimate == 6
    assert fit(single(max_tokens=16 * 24), "a.ckpt", max_epochs=1).global_step == 2 + 16


class Accumulates(SingleDeviceStrategy):
    """As DeepSpeed's engine, it divides each loss itself, and steps by its own count of batches across epochs."""

    handles_gradient_accumulation, batches = True, 0

    def backward(self, loss, *arguments):
        return super().backward(loss / self.lightning_module.trainer.accumulate_grad_batches, *arguments)

    def optimizer_step(self, optimizer, closure, *_, **__):
        closure()
        self.batches += 1
        if self.batches % self.lightning_module.trainer.accumulate_grad_batches == 0:
            optimizer.step()
            optimizer.zero_grad()


def test_a_strategy_that_accumulates_by_itself_gets_the_true_gradient_and_whole_steps():
    fitter, data = trainer(max_epochs=2, accumulate_grad_batches=4, strategy=Accumulates()), data_of("padded", 6)
    fitter.fit(model := Tiny(), data)
    trainer(max_epochs=2, limit_train_batches=2).fit(expected := Tiny(), data_of("padded", 24))
    assert abs(model.weights() - expected.weights()).max() < 2e-6
    assert data.state_dict()["cursor"]["step"] == fitter.global_step == 4
    with pytest.raises(ConfigError, match="limit_train_batches must be a multiple of accumulate_grad_batches=4"):
        fit(single(), max_epochs=1, accumulate_grad_batches=4, strategy=Accumulates(), limit_train_batches=6)
    with pytest.raises(ConfigError, match="a step of 12 batches takes 24"):
        fit(single(), max_epochs=1, accumulate_grad_batches=12, strategy=Accumulates())


def test_a_subclass_may_train_on_data_of_its_own():
    class ValidatesOnly(LMDataModule):
        def train_dataloader(self):
            return DataLoader([{"input_ids": torch.tensor([[7, 8]])}] * 3, batch_size=None)

    assert fit(ValidatesOnly(counting(101), seq_len=4), max_epochs=1).rows == [7] * 3
