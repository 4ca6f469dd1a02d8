"""Raw Parquet from an S3 server on loopback, each run in a new process with an empty cache."""

import itertools
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pyarrow.parquet

from benchmarks import peers, s3
from benchmarks.corpora import PARQUET_FILES, write_parquet
from benchmarks.measure import fresh, peak_megabytes, report
from lm_datamodule import LMDataModule, Text

BATCH_SIZE, SEQ_LEN, LARGE_FILES = 32, 1024, 2000
PROSE_BATCHES = 960  # nearly all of one pass


def ours(prefix, endpoint, cache, state=None, rank=0, ranks=1, max_tokens=1e12, **options):
    source = Text(f"s3://data/{prefix}", stream=True, storage_options=s3.options(endpoint))
    data = LMDataModule(
        source, batch_size=BATCH_SIZE // ranks, val_fraction=0, cache_dir=cache, max_tokens=max_tokens, **options
    )
    if state:
        data.load_state_dict(state)
    data.setup("fit", rank=rank, world_size=ranks)
    return data


def our_batches(*arguments, **options):
    return ours(*arguments, **options).train_dataloader()


def litdata_batches(lanes, workers, prefix, endpoint, cache):
    options = {"cache_dir": str(cache), "storage_options": {"endpoint_url": endpoint, **s3.KEYS}}
    return peers.litdata_pipeline(f"s3://data/{prefix}-indexed", BATCH_SIZE, SEQ_LEN, lanes, workers, **options)


def datasets_batches(peer, prefix, endpoint, cache):
    urls = [f"s3://data/{prefix}/{number}.parquet" for number in range(PARQUET_FILES)]
    return peer(urls, s3.options(endpoint), BATCH_SIZE, SEQ_LEN)


def timed_batches(make, count, prefix, endpoint, cache):
    """Seconds to the first batch, and million tokens/s up to the last."""
    import datasets  # noqa: F401
    import litdata.pipeline  # noqa: F401

    peers.import_s3_clients()
    shutil.rmtree(cache, ignore_errors=True)
    started = time.perf_counter()
    batches = iter(make(prefix, endpoint, cache))
    next(batches)
    first = time.perf_counter() - started
    taken = 1 + sum(1 for _ in itertools.islice(batches, count - 1))
    return first, taken * BATCH_SIZE * SEQ_LEN / 1e6 / (time.perf_counter() - started)


def late_state(endpoint, cache):
    """As after nine tenths of a pass. Only the latest group's rows are true, and a resume needs no more."""
    data = ours("large", endpoint, cache)
    next(iter(data.train_dataloader()))
    groups, state = data.feed.data.splits("train")[0].groups, data.state_dict()
    last = 1300
    rows = groups.rows_of(last).count
    state["sources"][0]["progress"] |= {"group_rows": (rows,) * (last + 1), "checksum": groups._checksums[last]}
    consumed = rows * last + rows // 2
    batches = consumed // BATCH_SIZE
    state["cursor"] |= dict.fromkeys(("step", "batches", "index"), batches)
    state["cursor"] |= {"position": consumed, "consumed": consumed, "tokens": consumed * SEQ_LEN}
    return state


def take_on_rank(endpoint, cache, rank):
    for _ in itertools.islice(our_batches("prose", endpoint, cache, rank=rank, ranks=4), PROSE_BATCHES):
        pass


def waiting_share(endpoint, cache, steps):
    """With steps of 50 ms that leave the processor alone, as a GPU's do."""
    shutil.rmtree(cache, ignore_errors=True)
    data = ours("large", endpoint, cache)
    batches, waited = iter(data.train_dataloader()), 0.0
    next(batches)
    for _ in range(steps):
        time.sleep(0.05)
        started = time.perf_counter()
        next(batches)
        waited += time.perf_counter() - started
    return waited / (0.05 * steps), len(data.state_dict()["sources"][0]["progress"]["group_rows"]) - 1


def memory_and_disk(endpoint, cache):
    shutil.rmtree(cache, ignore_errors=True)
    batches = iter(our_batches("large", endpoint, cache, cache_limit="400MB"))
    peaks = [peak_megabytes(lambda: sum(1 for _ in itertools.islice(batches, 6000)))[0] for _ in range(2)]
    return peaks, sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) / 1e6


def run(corpora, runs):
    def whole(folder):
        folder.mkdir()
        documents = corpora.documents()
        write_parquet(documents + documents[: len(documents) // 8], folder / "0000.parquet")

    prose, large, cache = (
        corpora.parquet(),
        corpora.made("parquet-whole", whole),
        corpora.folder / "cold-cache",
    )
    with s3.server(corpora.folder / "s3") as server:
        endpoint = server.endpoint
        server.upload(prose, "prose")
        server.upload(corpora.indexed_parquet(), "prose-indexed")
        server.upload(large, "large")
        server.link("large", "0000.parquet", [f"{number:04}.parquet" for number in range(1, LARGE_FILES)])
        gigabytes = (large / "0000.parquet").stat().st_size * LARGE_FILES / 1e9

        starts = {"first batch, with no max_tokens": partial(our_batches, max_tokens=None)} | {
            "first batch": our_batches,
            "a late resume": partial(our_batches, state=fresh(late_state, endpoint, cache)),
        }
        seconds = {
            name: [fresh(timed_batches, make, 1, "large", endpoint, cache)[0] for _ in range(runs)]
            for name, make in starts.items()
        }
        report(f"{gigabytes:.0f} GB in {LARGE_FILES:,} Parquet files", "seconds", seconds, ratios=False)

        contenders = {
            "lm_datamodule": our_batches,
            "datasets, streaming": partial(datasets_batches, peers.datasets_stream),
        }
        contenders["a bare loop over datasets' rows"] = partial(datasets_batches, peers.bare_stream)
        for lanes, workers in [(4, 1), (2, 2), (1, 1)]:
            contenders[f"litdata's Pipeline, {lanes} lanes, {workers} threads"] = partial(
                litdata_batches, lanes, workers
            )
        found = {name: [] for name in contenders}
        for name in [*contenders] * runs:
            found[name].append(fresh(timed_batches, contenders[name], PROSE_BATCHES, "prose", endpoint, cache))
        for column, (title, unit) in enumerate([("first batch", "seconds"), ("one pass", "million tokens/s")]):
            results = {name: [pair[column] for pair in pairs] for name, pairs in found.items()}
            report(f"The prose in {PARQUET_FILES} Parquet files: {title}", unit, results)

        shutil.rmtree(cache, ignore_errors=True)
        with server.counted() as (proxy, sent), ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(take_on_rank, proxy, cache), range(4)))
        footers = map(pyarrow.parquet.read_metadata, prose.iterdir())
        used = sum(
            own.row_group(i).column(0).total_compressed_size for own in footers for i in range(own.num_row_groups)
        )
        print(f"\nBytes downloaded by 4 ranks, per byte of the column used: {sum(sent) / used:.3f}")
        share, edges = fresh(waiting_share, endpoint, cache, 1200)
        print(f"Share of a 50 ms step spent waiting, over {edges} edges of groups: {share:.2%}")
        (first, second), disk = fresh(memory_and_disk, endpoint, cache)
        print(
            f"Peak growth of private memory over 200 million tokens, and over the next: {first:.0f} MB, {second:.0f} MB"
        )
        print(f"The cache after that, with cache_limit=400MB: {disk:.0f} MB")
