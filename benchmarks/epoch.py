"""One epoch of the built-in GPT on a small QA set."""

from functools import partial

import torch

from benchmarks.measure import compare, timed
from benchmarks.trainer import quiet_trainer
from lm_datamodule import QA, LMDataModule
from lm_datamodule.cli.gpt import GPT


def one_epoch(path, pack=False, **options):
    data = LMDataModule(QA(path, pack=pack), seq_len=1024, batch_size=4, val_fraction=0, **options)
    data.prepare_data()
    model = GPT(data.vocab_size, data.seq_len, data.metrics())
    return timed(quiet_trainer(max_epochs=1, accelerator="auto").fit, model, data)


def run(corpora, runs):
    ways = {"packed": {"pack": True}, "trimmed": {"trim_padding": True}, "padded": {}}
    contenders = {name: partial(one_epoch, corpora.qa(), **options) for name, options in ways.items()}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, one run"
    compare(
        f"An epoch of the built-in GPT, 4 x 1024, on {device}",
        "seconds",
        contenders,
        runs if torch.cuda.is_available() else 1,
    )
