"""On CUDA: the share of a GPT-2-small step that waits for data; torch.compile, attention kernels, bfloat16 and FSDP."""

import statistics
import time

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.profilers import SimpleProfiler
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.trainer import quiet_trainer
from lm_datamodule import QA, LMDataModule, Shards, flex_mask, sdpa_mask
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


def fit_through_phases(source, **options):
    """The graphs that were compiled, the shapes that were seen, and the last loss."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    phases = [{"after_tokens": 0, "seq_len": 256, "batch_size": 16}, {"after_tokens": 1e5, "seq_len": 256}]
    phases += [{"after_tokens": 3e5, "seq_len": 512}, {"after_tokens": 5e5}]
    data = Watched(source, batch_size=16, max_tokens=7e5, phases=phases, isolate_documents=True)
    model = GPT(50304, 1024, data.metrics(), width=256, layers=2, heads=4)
    model.forward = torch.compile(model.forward)
    trainer = quiet_trainer(max_epochs=1, accelerator="cuda", **options)
    trainer.fit(model, data)
    graphs, loss = torch._dynamo.utils.counters["stats"]["unique_graphs"], trainer.callback_metrics["loss"]
    return f"{trainer.global_step} steps, {data.tokens_seen:,} tokens, {graphs} graphs, last loss {loss:.2f}"


class Packed(LightningModule):
    """A transformers model on packed "hf" batches."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.seen = small_llama("sdpa"), []

    def training_step(self, batch):
        self.seen.append(batch["input_ids"].tolist())
        return self.model(**batch).loss

    def validation_step(self, batch):
        targets = batch["shift_labels"][batch["shift_labels"] >= 0]
        self.log("mean", targets.double().mean(), batch_size=len(targets), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def small_llama(attention):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50257, initializer_range=0.1, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def packed(path):
    return LMDataModule(
        QA(path, pack=True), seq_len=512, batch_size=4, batch_format="hf", tokenizer="gpt2", val_fraction=0.05
    )


def resumes_exactly(path, folder, make_options):
    """Whether a resumed run has the batches of an unbroken one, and how far off its validation mean is."""
    models, trainers = [], []
    for steps, checkpoint in [(20, None), (9, None), (20, folder / "gpu.ckpt")]:
        trainers.append(quiet_trainer(max_steps=steps, accelerator="cuda", limit_val_batches=1.0, **make_options()))
        models.append(Packed())
        trainers[-1].fit(models[-1], packed(path), ckpt_path=checkpoint)
        trainers[-1].save_checkpoint(folder / "gpu.ckpt")
    targets = torch.cat([batch["shift_labels"].flatten() for batch in packed(path).val_dataloader()])
    checker = quiet_trainer(accelerator="cuda", limit_val_batches=1.0, **make_options())
    mean = checker.validate(Packed(), packed(path), verbose=False)[0]["mean"]
    error = abs(mean / targets[targets >= 0].double().mean().item() - 1)
    is_exact = models[1].seen + models[2].seen == models[0].seen
    return f"the same batches after a resume: {is_exact}; validation mean off by {error:.0e}"


def flash_difference(path):
    """torch's own flash kernel on the batch's cu_seq_lens, beside attention under the mask of its documents."""
    from torch.nn.attention.varlen import varlen_attn

    batch = {
        key: value.cuda() if torch.is_tensor(value) else value
        for key, value in next(iter(packed(path).train_dataloader())).items()
    }
    rows, width = batch["input_ids"].shape
    query, key, value = torch.randn(3, rows, 4, width, 64, device="cuda", dtype=torch.bfloat16)
    flat = [own.transpose(1, 2).flatten(0, 1) for own in (query, key, value)]
    lengths = [batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    flash = varlen_attn(*flat, *lengths, window_size=(-1, 0)).unflatten(0, (rows, width)).transpose(1, 2)
    return (flash - scaled_dot_product_attention(query, key, value, sdpa_mask(batch["seq_idx"]))).abs().max()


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
    print(f"  Flash attention on hf batches differs by at most {flash_difference(corpora.qa()):.1e}, in bfloat16")
    print(f"  torch.compile through 4 phases: {fit_through_phases(source, precision='bf16-mixed')}")
    ways = {
        "bf16-true": lambda: {"precision": "bf16-true"},
        "FSDP on one GPU, bf16-true": lambda: {"precision": "bf16-true", "strategy": "fsdp"},
    }
    for name, make_options in ways.items():
        print(f"  {name}: {resumes_exactly(corpora.qa(), corpora.folder, make_options)}")
