"""What the loader adds to a Trainer whose step does nothing."""

import logging
import time
import warnings

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from benchmarks.measure import compare
from lm_datamodule import LMDataModule, Shards

STEPS = 10_000


def quiet_trainer(**options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**{"accelerator": "cpu", "devices": 1, "limit_val_batches": 0} | off | options)


class Idle(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Constant(LightningDataModule):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __len__(self):
        return STEPS

    def __iter__(self):
        return (self.batch for _ in range(STEPS))

    def train_dataloader(self):
        return self


def steps_per_second(data):
    trainer, started = quiet_trainer(max_steps=STEPS), time.perf_counter()
    trainer.fit(Idle(), data)
    return STEPS / (time.perf_counter() - started)


def run(corpora, runs):
    def data():
        return LMDataModule(Shards(corpora.shards(8), dtype="uint16"), batch_size=8, seq_len=256)

    constant = Constant(next(iter(data().train_dataloader())))
    contenders = {
        "lm_datamodule": lambda: steps_per_second(data()),
        "one constant batch": lambda: steps_per_second(constant),
    }
    compare("Trainer.fit with an empty step, 8 x 256", "steps/s", contenders, 2 * runs)
