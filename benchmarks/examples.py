"""Padded, packed, isolated and mixed rows, and planning the packing."""

import json
import warnings
from functools import partial

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.measure import compare, per_second, timed
from benchmarks.windows import ours, race
from lm_datamodule import QA, LMDataModule, Mix, Shards, Text
from lm_datamodule.rows.packing import pack


def encoded_rows(path):
    data = LMDataModule(QA(path))
    with open(path, "rb") as file:
        pairs = [
            (data.prompt(row["question"]), [*data.encode(row["answer"]), data.eos_id]) for row in map(json.loads, file)
        ]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]


def run(corpora, runs):
    import datasets
    import pyarrow as pa
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    warnings.filterwarnings("ignore", ".*do not fit")
    small, large, rows = corpora.qa(), corpora.many_pairs(), encoded_rows(corpora.qa())
    collator = DataCollatorForLanguageModeling(pad_token_id=50256, pad_to_multiple_of=512)
    loaders = {
        "lm_datamodule": ours(QA(small), 32, 512),
        "lm_datamodule, 100 times the examples": ours(QA(large), 32, 512),
        "lm_datamodule, trim_padding": ours(QA(small), 32, 512, trim_padding=True),
        "TRL's collator on encoded rows": DataLoader(rows, 32, shuffle=True, drop_last=True, collate_fn=collator),
    }
    corpora.warm()
    compare(
        "Padded QA, 32 x 512", "examples/s", {name: partial(per_second, it, 32) for name, it in loaders.items()}, runs
    )

    shards = sorted(corpora.shards(8).glob("*.bin"))
    for shape in [(8, 256), (32, 1024)]:
        loaders = {
            "a Mix of 8": ours(Mix({path.name: Shards(path, dtype="uint16") for path in shards}), *shape),
            "packed QA": ours(QA(large, pack=True), *shape),
            "packed QA, the small set": ours(QA(small, pack=True), *shape),
            'packed QA, "hf" batches': ours(QA(large, pack=True), *shape, batch_format="hf", tokenizer="gpt2"),
            "isolated windows, by index": ours(Text(corpora.prose()), *shape, isolate_documents=True),
            "isolated windows, by eos_id": ours(
                Shards(shards, dtype="uint16", eos_id=0), *shape, isolate_documents=True
            ),
            'plain windows, "tuple" batches': ours(Shards(shards, dtype="uint16"), *shape, batch_format="tuple"),
            "plain windows, shuffle_shards=4": ours(Shards(shards, dtype="uint16", shuffle_shards=4), *shape),
            "plain windows": ours(Shards(shards, dtype="uint16"), *shape),
        }
        corpora.warm(*shards)
        race("Other rows beside plain windows", loaders, *shape, runs)

    lengths = np.array([len(row["input_ids"]) - 1 for row in rows])
    print("\nPacked rows (least possible)")
    for size in (512, 1024, 2048):
        cut = lengths.clip(max=size)
        print(f"  at {size}: {len(pack(cut, size)[1]) - 1} ({-(-cut.sum() // size)})")
    many = np.random.default_rng(0).choice(lengths, 10_000_000)
    offsets = np.append(0, many[:200_000].cumsum()).astype(np.int32)
    table = datasets.Dataset(
        pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int32))})
    )
    planners = {
        "lm_datamodule, 10 million examples": lambda: len(many) / timed(pack, many, 1024),
        "TRL's pack_dataset, 200,000 examples": lambda: len(table) / timed(pack_dataset, table, 1024),
    }
    compare("Packing at 1,024", "examples/s", planners, min(runs, 3))
