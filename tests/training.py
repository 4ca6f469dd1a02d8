"""A model that records what it is fed, a quiet Trainer, and real processes for ranks."""

import multiprocessing
import os
import sys
import traceback
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer

from tests.support import free_port


class Recorder(LightningModule):
    """Its weights depend on every batch and on their order."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.seen, self.steps, self.inputs, self.evaluated = [], [], [], []

    def training_step(self, batch, batch_idx):
        ids = batch["input_ids"]
        self.seen.append((self.current_epoch, batch_idx, self.global_step, ids[:, 0].tolist()))
        self.steps.append(self.trainer.fit_loop.epoch_loop._batches_that_stepped)
        self.inputs.append(ids.tolist())
        return (self.weight * ids[:, :2].double().sin()).sum(1).sub(1).square().mean()

    def validation_step(self, batch):
        targets = batch["targets"][batch["targets"] != -100]
        self.evaluated.append(targets.tolist())
        self.log("mean", targets.double().mean(), batch_size=batch["num_targets"], sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["row_ids"].tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)
        by_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}
        return [optimizer], [by_step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    @property
    def rows(self):
        return [first for *_, firsts in self.seen for first in firsts]


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    ranks = int(os.environ.get("TEST_RANKS", 1))  # Lightning removes WORLD_SIZE after each run
    placed = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    return Trainer(**quiet | placed | options)


def fit(data, ckpt_path=None, save=None, model=None, **options):
    model = model or Recorder()
    fitter = trainer(**options)
    fitter.fit(model, data, ckpt_path=ckpt_path)
    if save:
        fitter.save_checkpoint(save)
    return model


def forbid_warnings():
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", category=FutureWarning)  # Lightning's own use of torch
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    warnings.filterwarnings("ignore", "GPU available but not used")


LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["lm_datamodule.integrations.lightning.datamodule", "tests.training", "torch._dynamo"]
    )
    return context


def _run_rank(results, environment, folder, function, arguments):
    os.environ.update(environment)
    os.chdir(folder)
    try:
        results.put((int(environment["RANK"]), function(*arguments), None))
    except BaseException:
        results.put((0, None, traceback.format_exc()))


def on_ranks(count, function, *arguments):
    """What `function` returns in each of `count` processes, which are started as torchrun would."""
    context = processes()
    shared = {**os.environ, **LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count), "NODE_RANK": "0"}
    shared["TEST_RANKS"] = str(count)
    results = context.Queue()
    ranks = [
        context.Process(
            target=_run_rank,
            args=(results, shared | {"RANK": str(r), "LOCAL_RANK": str(r)}, os.getcwd(), function, arguments),
        )
        for r in range(count)
    ]
    for rank in ranks:
        rank.start()
    try:
        found = {}
        for _ in ranks:
            rank, value, error = results.get(timeout=300)
            assert error is None, error
            found[rank] = value
        return [found[rank] for rank in range(count)]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
