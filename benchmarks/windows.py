"""Shuffled windows. Ours has default options, the validation hold-out included."""

import statistics
from functools import partial

from benchmarks import peers
from benchmarks.measure import compare, per_second
from lm_datamodule import LMDataModule, Shards, Text

PEERS = ("unfold + DataLoader", "the same, widened by NumPy", "litdata", "litdata, on threads", "datasets", "grain")
SHAPES = [(8, 256), (32, 1024), (64, 4096)]


def ours(source, batch_size, seq_len, **options):
    return LMDataModule(source, batch_size=batch_size, seq_len=seq_len, **options).train_dataloader()


def best_peer(results):
    return max((name for name in results if name in PEERS), key=lambda name: statistics.median(results[name]))


def race(title, loaders, batch_size, seq_len, runs, baseline=None):
    contenders = {name: partial(per_second, loader, batch_size * seq_len / 1e6) for name, loader in loaders.items()}
    for warm_up in contenders.values():
        warm_up()
    compare(f"{title}, {batch_size} x {seq_len}", "million tokens/s", contenders, runs, baseline)


def run(corpora, runs, workers=0):
    file = corpora.shards(1) / "0000.bin"
    for shape in SHAPES:
        sources = {
            f"{count:,} shard{'s' * (count > 1)}": Shards(corpora.shards(count), dtype="uint16") for count in (1000, 1)
        }
        sources["Text from JSONL"] = Text(corpora.prose())
        loaders = {
            f"lm_datamodule, {name}": ours(source, *shape, num_workers=workers) for name, source in sources.items()
        }
        loaders |= {} if workers else {"bare NumPy": peers.BareNumpy(file, *shape)}
        loaders |= {
            "unfold + DataLoader": peers.unfold(file, *shape, workers, tuned=False),
            "the same, widened by NumPy": peers.unfold(file, *shape, workers, tuned=True),
            "litdata": peers.litdata(peers.litdata_chunks(corpora, file, 10), *shape, workers),
            "datasets": peers.hf_datasets(corpora, file, *shape, workers),
            "grain": peers.grain(file, *shape, workers),
        }
        if workers:
            loaders["litdata, on threads"] = peers.litdata(
                peers.litdata_chunks(corpora, file, 10), *shape, workers, True
            )
        corpora.warm(file, corpora.shards(1000), corpora.folder / "litdata-10", corpora.folder / f"datasets-{shape[1]}")
        race(
            f"Shuffled windows on {workers} workers" if workers else "Shuffled windows",
            loaders,
            *shape,
            runs,
            best_peer,
        )
