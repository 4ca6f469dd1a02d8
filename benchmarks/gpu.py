"""On CUDA: the share of a GPT-2-small step that waits for data, pinned memory, torch.compile and FlexAttention."""

import statistics
import time

import torch
from lightning.pytorch import Callback
from lightning.pytorch.profilers import SimpleProfiler
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.trainer import quiet_trainer
from lm_datamodule import LMDataModule, Shards, flex_mask, sdpa_mask
from lm_datamodule.cli.gpt import GPT

STEPS, WARM_UP = 150, 20


class Clock(Callback):
    """The GPU is drained at each step's end, so no wait for data can hide behind it."""

    def __init__(self):
        self.starts, self.ends = [], []

    def on_train_batch_start(self, *_):
        torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    def on_train_batch_end(self, *_):
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


class Watched(LMDataModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert all(value.is_pinned() for value in batch.values() if torch.is_tensor(value))
        return batch


def run(corpora, runs):
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    source = Shards(corpora.shards(8), dtype="uint16", eos_id=0)
    for isolate in (False, True):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        data = Watched(source, batch_size=32, isolate_documents=isolate)
        model, clock = GPT(50304, 1024, data.metrics(), width=768, layers=12, heads=12, learning_rate=3e-4), Clock()
        model.forward = torch.compile(model.forward)
        options = {"accelerator": "cuda", "precision": "bf16-mixed", "profiler": SimpleProfiler()}
        trainer = quiet_trainer(max_steps=STEPS, callbacks=[clock], **options)
        trainer.profiler.describe = lambda: None
        trainer.fit(model, data)
        gaps = [start - end for start, end in zip(clock.starts[WARM_UP + 1 :], clock.ends[WARM_UP:])]
        step = (clock.ends[-1] - clock.ends[WARM_UP]) / len(gaps)
        waits = trainer.profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"][WARM_UP:]
        print(
            f"  GPT-2 small, 32 x 1024, pinned, isolate_documents={isolate}: {1000 * step:.1f} ms a step, of which "
            f"{statistics.mean(waits) / step:.2%} waits for the loader and "
            f"{statistics.mean(gaps) / step:.2%} is between steps (that, the copy and Lightning); "
            f"{torch._dynamo.utils.counters['stats']['unique_graphs']} graph(s) compiled"
        )
    documents = next(iter(LMDataModule(source, isolate_documents=True).train_dataloader()))["document_ids"].cuda()
    query, key, value = torch.randn(3, 8, 12, 1024, 64, device="cuda")
    flex = torch.compile(flex_attention)(query, key, value, block_mask=flex_mask(documents))
    difference = (flex - scaled_dot_product_attention(query, key, value, sdpa_mask(documents))).abs().max()
    print(f"  FlexAttention differs from scaled_dot_product_attention by at most {difference:.1e}")
