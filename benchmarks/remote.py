"""Shards from an S3 server on loopback, into an empty cache."""

import shutil
import time

from benchmarks import peers, s3
from benchmarks.measure import fresh, report
from lm_datamodule import LMDataModule, Shards

SHARDS, BATCH_SIZE, SEQ_LEN = 20, 32, 1024


def one_epoch(who, endpoint, cache):
    """Seconds to the first batch, and million tokens/s over the epoch."""
    peers.import_s3_clients()
    shutil.rmtree(cache, ignore_errors=True)
    started = time.perf_counter()
    if who == "lm_datamodule":
        source = Shards("s3://data/ours", dtype="uint16", shuffle_shards=2, storage_options=s3.options(endpoint))
        data = LMDataModule(source, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, cache_dir=cache, cache_limit="50MB")
        batches = iter(data.train_dataloader())
    else:
        options = {"cache_dir": str(cache), "max_cache_size": "50MB"}
        options["storage_options"] = {"endpoint_url": endpoint, **s3.KEYS}
        threads = int("thread" in who)  # with two, one can close a chunk under the other
        batches = iter(peers.litdata("s3://data/litdata", BATCH_SIZE, SEQ_LEN, threads, bool(threads), **options))
    next(batches)
    first = time.perf_counter() - started
    count = 1 + sum(1 for _ in batches)
    return first, count * BATCH_SIZE * SEQ_LEN / 1e6 / (time.perf_counter() - started)


def run(corpora, runs):
    with s3.server(corpora.folder / "s3") as server:
        server.upload(corpora.shards(SHARDS), "ours")
        server.upload(peers.litdata_chunks(corpora, corpora.shards(1) / "0000.bin", SHARDS), "litdata")
        found = {"lm_datamodule": [], "litdata, on a thread": [], "litdata": []}
        for who in [*found] * runs:
            found[who].append(fresh(one_epoch, who, server.endpoint, corpora.folder / "cold-cache"))
    for column, (title, unit) in enumerate([("first batch", "seconds"), ("one epoch", "million tokens/s")]):
        results = {who: [pair[column] for pair in pairs] for who, pairs in found.items()}
        report(f"S3, {SHARDS} shards of 10 MB, a 50 MB cache: {title}", unit, results)
