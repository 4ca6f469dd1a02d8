"""The work that one pass over pairs or chats gives a model, beside TRL: in operations, seconds and memory.

    python -m benchmarks.model_work PAIRS.json TOOL_CHATS.json [--time]

Both files are lists of ShareGPT records. Operations are counted as they reach a tiny model, and priced for one of 1B
parameters. `--time` runs such a model on a GPU, or a small one on the CPU.
"""

import argparse
import copy
import ctypes
import json
import random
import statistics
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import datasets
import torch
import transformers
import trl
from torch.nn.functional import logsigmoid, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measure import peak_megabytes
from lm_datamodule import Chat, LMDataModule, Pairs, pair_sums, target_losses

SEQ_LEN, LONGEST_PAIR, TINY, FEW_IDS = 8192, 4096, 16, 64
PRICES = {"positions": 6 * 0.97e9, "logits": 6 * 0.26e9, "attended": 12 * 16 * 2048}
ROLES = {"system": "system", "human": "user", "gpt": "assistant", "observation": "tool"}
QWEN_TOKENS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]


def message(turn):
    if turn["from"] != "function_call":
        return {"role": ROLES[turn["from"]], "content": turn["value"]}
    call = {"type": "function", "function": json.loads(turn["value"])}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def tasks(pairs_path, chats_path, tokenizer):
    """Each has a name, records in the form that TRL reads, and a tokenizer."""

    def length(pair, side):
        return len(tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"])

    pairs = [
        {"prompt": list(map(message, pair["conversations"]))}
        | {side: [message(pair[side])] for side in ("chosen", "rejected")}
        for pair in json.loads(pairs_path.read_bytes())
    ]
    pairs = [pair for pair in pairs if length(pair, "chosen") + length(pair, "rejected") <= LONGEST_PAIR]
    yield "pairs", pairs, tokenizer
    yield "their chosen sides, as chats", [{"messages": pair["prompt"] + pair["chosen"]} for pair in pairs], tokenizer
    qwen = copy.deepcopy(tokenizer)
    qwen.add_tokens(QWEN_TOKENS)
    qwen.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text("utf-8")
    chats = [
        {"messages": list(map(message, chat["conversations"])), "tools": chat["tools"]}
        for chat in json.loads(chats_path.read_bytes())
    ]
    yield "chats with tools, on Qwen3's template", chats, qwen


def our_batches(records, tokenizer, seq_len=SEQ_LEN, **options):
    source = (Pairs if "chosen" in records[0] else Chat)(dataset=records, pack=True, overlong="error", **options)
    data = LMDataModule(source, tokenizer=tokenizer, seq_len=seq_len, batch_size=1, val_fraction=0)
    return list(data.train_dataloader())


def ours(model, records, tokenizer):
    """Yield a name, the batches of one pass, and a function from a batch to its loss."""

    def loss_of(batch):
        losses = target_losses(model, batch)
        if "side_ids" in batch:
            chosen, rejected = pair_sums(-losses, batch)
            losses = -logsigmoid(0.1 * (chosen - rejected))
        return losses.sum() / batch["loss_divisor"]

    yield "ours, packed", our_batches(records, tokenizer), loss_of
    yield "ours, share_prefixes", our_batches(records, tokenizer, share_prefixes=True), loss_of
    if "tools" in records[0]:
        yield 'ours, history="kept"', our_batches(records, tokenizer, history="kept"), loss_of


class WithKnownReference(trl.DPOTrainer):
    def _precompute_ref_logps(self, dataset, *_):
        return dataset.map(lambda _: {"ref_chosen_logps": 0.0, "ref_rejected_logps": 0.0})


def theirs(model, records, tokenizer):
    """As `ours`. For pairs, the reference model's work is done beforehand, and left out for both."""
    rows = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    options = {"output_dir": tempfile.mkdtemp(), "max_length": LONGEST_PAIR, "report_to": [], "bf16": False}
    options |= {"gradient_checkpointing": False, "use_cpu": model.device.type != "cuda"}
    given = {"train_dataset": rows, "processing_class": tokenizer}

    def made(**more):
        if "chosen" in records[0]:
            return WithKnownReference(model, args=trl.DPOConfig(precompute_ref_log_probs=True, **options), **given)
        return trl.SFTTrainer(model, trl.SFTConfig(assistant_only_loss=True, **options | more), **given)

    def run(name, trainer, examples, size):
        batches = [trainer.data_collator(examples[at : at + size]) for at in range(0, len(examples), size)]
        return name, batches, lambda batch: trainer.compute_loss(model, batch)

    trainer = made()
    examples = list(trainer.train_dataset)
    random.Random(0).shuffle(examples)
    yield run("TRL, batches of 8 (its default)", trainer, examples, 8)
    yield run("TRL, batches of 1", trainer, examples, 1)
    examples.sort(key=lambda example: trainer.data_collator([example])["input_ids"].shape[1])
    for size in (4, 8):
        yield run(f"TRL, batches of {size}, sorted by length", trainer, examples, size)
    if "chosen" not in records[0]:
        trainer = made(packing=True)
        yield run("TRL, packed, with no flash-attn", trainer, list(trainer.train_dataset), 1)


def least_work(records, tokenizer):
    """The work of each record as a plain trie of (input, next token), in which a node has loss at most once."""
    work, sides = Counter(), 2 if "chosen" in records[0] else 1
    for batch in our_batches(records, tokenizer, 8 * SEQ_LEN, carry=[]):
        has_loss = {}
        for document in batch["document_ids"][~batch["padding_mask"]].unique():
            inputs, targets, examples = (
                batch[key][batch["document_ids"] == document].tolist()
                for key in ("input_ids", "targets", "example_ids")
            )
            node = max(examples) // sides
            last_target = max(at for at, target in enumerate(targets) if target >= 0)
            for depth, following in enumerate([*inputs[1 : last_target + 1], targets[last_target]]):
                node, is_target = hash((node, inputs[depth], following)), targets[depth] >= 0
                if is_target and has_loss.get(node):
                    node = hash((node, int(document)))
                if node not in has_loss:
                    work.update(positions=1, attended=depth + 1)
                has_loss[node] = has_loss.get(node) or is_target
                work.update(logits=int(is_target))
    return work


def on(model, batch):
    """Return the batch on the model's device, with ids that its vocabulary has."""
    batch = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
    ids = batch.keys() & {"input_ids", "targets", "labels"}
    return batch | {key: batch[key].clamp(max=model.config.vocab_size - 1) for key in ids}


def counted_work(model, batches, loss_of):
    work = Counter()

    class Attention(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is scaled_dot_product_attention:
                (rows, _, queries, _), keys = arguments[0].shape, arguments[1].shape[2]
                work["attended"] += rows * queries * ((keys + 1) / 2 if options.get("is_causal") else keys)
            return function(*arguments, **options or {})

    class Head(TorchDispatchMode):
        """Only the head multiplies into more columns than the model is wide."""

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and result.shape[1] > TINY:
                work["logits"] += result.numel() / FEW_IDS
            return result

    loss_of(on(model, batches[0]))  # any probe of the model runs here
    count = model.model.norm.register_forward_pre_hook(lambda _, given: work.update(positions=given[0].numel() / TINY))
    with count, Attention(), Head():
        for batch in batches:
            loss_of(on(model, batch))
    return work


def operations(work):
    return sum(PRICES[kind] * count for kind, count in work.items())


def timed_passes(model, batches, loss_of):
    """Return the seconds of each pass, forward and backward. A GPU warms up on a whole pass, and a CPU on a batch."""
    seconds = []
    for some in [batches] * 4 if model.device.type == "cuda" else [batches[:1], batches]:
        started = time.perf_counter()
        for batch in some:
            (loss := loss_of(on(model, batch))).backward()
            model.zero_grad()
        loss.item()  # which waits for a GPU
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def peak_gigabytes(model, batches, loss_of):
    """Return the most memory that the largest batch adds to the model's own."""
    batch = on(model, max(batches, key=lambda batch: batch["input_ids"].numel()))
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss_of(batch).backward()
        return (torch.cuda.max_memory_allocated() - before) / 1e9
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would be used again, and not be counted
    return peak_megabytes(lambda: loss_of(batch).backward())[0] / 1e3


def llama(layers, width, inner, heads, shared_heads, vocabulary):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    heads = {"num_attention_heads": heads, "num_key_value_heads": shared_heads}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True))


def count(records, tokenizer):
    least = operations(least_work(records, tokenizer))
    for contenders in (ours, theirs):
        model = llama(1, TINY, TINY, 1, 1, FEW_IDS)
        for name, batches, loss_of in contenders(model, records, tokenizer):
            with torch.no_grad():
                print(f"  {name:40} {operations(counted_work(model, batches, loss_of)) / least:5.2f}", flush=True)


def measure(records, tokenizer):
    has_gpu = torch.cuda.is_available()
    for contenders in (ours, theirs):
        with torch.device("cuda" if has_gpu else "cpu"):
            model = llama(16, 2048, 8192, 32, 8, 128256).bfloat16() if has_gpu else llama(2, 256, 1024, 4, 2, 2048)
        for name, batches, loss_of in contenders(model, records, tokenizer):
            try:
                seconds = timed_passes(model.train(), batches, loss_of)
            except torch.OutOfMemoryError:
                print(f"  {name:40} out of memory")
                continue
            median, memory = statistics.median(seconds), peak_gigabytes(model, batches, loss_of)
            spread = f" ±{(max(seconds) - min(seconds)) / 2 / median:3.0%}" if has_gpu else ""
            print(f"  {name:40} {median:6.2f} s{spread} {memory:6.2f} GB", flush=True)
        del model, loss_of


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.model_work", description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"One pass on {device}" if arguments.time else "Operations, where 1 is the least that gives the exact loss")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    for name, records, its_tokenizer in tasks(arguments.pairs, arguments.chats, tokenizer):
        print(f"\n{len(records)} {name}")
        (measure if arguments.time else count)(records, its_tokenizer)


if __name__ == "__main__":
    main()
