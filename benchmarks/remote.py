"""Streaming from moto's S3 server on loopback, into an empty cache."""

import shutil
import socket
import subprocess
import sys
import time

import boto3

from benchmarks import peers
from benchmarks.measure import fresh, report
from lm_datamodule import LMDataModule, Shards

SHARDS, BATCH_SIZE, SEQ_LEN = 20, 32, 1024
KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}


def one_epoch(who, endpoint, cache):
    """Seconds to the first batch, and million tokens/s over the epoch."""
    import s3fs  # noqa: F401
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for a server without TLS

    shutil.rmtree(cache, ignore_errors=True)
    started = time.perf_counter()
    if who == "litdata":
        options = {
            "cache_dir": str(cache),
            "max_cache_size": "50MB",
            "storage_options": {"endpoint_url": endpoint, **KEYS},
        }
        batches = iter(peers.litdata("s3://tokens/litdata", BATCH_SIZE, SEQ_LEN, 0, **options))
    else:
        source = Shards(
            "s3://tokens/ours",
            dtype="uint16",
            shuffle_shards=2,
            storage_options={"client_kwargs": {"endpoint_url": endpoint, **KEYS}},
        )
        data = LMDataModule(source, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, cache_dir=cache, cache_limit="50MB")
        batches = iter(data.train_dataloader())
    next(batches)
    first = time.perf_counter() - started
    count = 1 + sum(1 for _ in batches)
    return first, count * BATCH_SIZE * SEQ_LEN / 1e6 / (time.perf_counter() - started)


def run(corpora, runs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(3)
            client = boto3.client("s3", endpoint_url=endpoint, **KEYS)
            client.create_bucket(Bucket="tokens")
            chunks = peers.litdata_chunks(corpora, corpora.shards(1) / "0000.bin", SHARDS)
            for prefix, folder in {"ours": corpora.shards(SHARDS), "litdata": chunks}.items():
                for path in folder.iterdir():
                    client.put_object(Bucket="tokens", Key=f"{prefix}/{path.name}", Body=path.read_bytes())
            found = {"lm_datamodule": [], "litdata": []}
            for who in [*found] * runs:
                found[who].append(fresh(one_epoch, who, endpoint, corpora.folder / "cold-cache"))
        finally:
            server.terminate()
    for column, (title, unit) in enumerate([("first batch", "seconds"), ("one epoch", "million tokens/s")]):
        results = {who: [pair[column] for pair in pairs] for who, pairs in found.items()}
        report(f"S3, {SHARDS} shards of 10 MB, a 50 MB cache: {title}", unit, results)
