"""How near `balance` comes to the bound on real documents, and what a rank spends on it."""

import dataclasses
import itertools
import statistics
import time

import numpy as np

from lm_datamodule import LMDataModule, Shards, Text
from lm_datamodule.loading.training import block_requests
from lm_datamodule.order.plan import Topology

SEQ_LEN, ACCUMULATE, STEPS, BLOCK_BATCHES = 32768, 4, 200, 16


def sources(corpora):
    prose = corpora.prose()
    shards = corpora.made("prose-shards", LMDataModule(Text(prose), val_fraction=0).export)
    return {
        "packed": (Text(prose, pack=True), {}),
        "isolated": (Text(prose), {"isolate_documents": True}),
        "isolated, no index": (Shards(sorted(shards.glob("*.bin")), eos_id=50256), {"isolate_documents": True}),
    }


def requests(feed, ranks, rank, balance):
    """The rows that a rank's loader asks for, block by block, with their `loss_divisor`."""
    (steps,) = feed.look_ahead(Topology(1, ranks, ACCUMULATE)).schedule_slices
    batching = dataclasses.replace(steps.batching, balance=steps.batching.balance if balance else None)
    steps = dataclasses.replace(steps, batching=batching, batches=STEPS * ACCUMULATE)
    return [request.rows for request in block_requests(steps, feed.data.rows("train"), rank, BLOCK_BATCHES, 1)]


def costs_of_rows(rows):
    """From the `position_ids` that the model gets, and not from what `balance` reckons with."""
    blocks = (rows.gather(np.array([row])) for row in range(rows.count))
    lines = (block.named["position_ids"][0, : None if block.lengths is None else block.lengths[0]] for block in blocks)
    return np.array([line.sum(dtype=np.int64) + len(line) for line in lines])


def slowest_over_bound(feed, costs, ranks, balance):
    """For each step. The bound is the mean rank's cost, or the costliest row's with the cheapest, if that is more."""
    rows = np.array([np.concatenate(requests(feed, ranks, rank, balance)) for rank in range(ranks)])
    steps = costs[rows].reshape(ranks, STEPS, ACCUMULATE).transpose(1, 0, 2)
    ordered = np.sort(steps.reshape(STEPS, -1))
    bounds = np.maximum(ordered.sum(1) / ranks, ordered[:, -1] + ordered[:, : ACCUMULATE - 1].sum(1))
    return steps.sum(2).max(1) / bounds


def added_milliseconds(feed, ranks):
    """Processor time for each batch, beyond that of the same rank without `balance`."""
    seconds = []
    for balance in (False, True):
        started = time.process_time()
        requests(feed, ranks, 0, balance)
        seconds.append(time.process_time() - started)
    return (seconds[1] - seconds[0]) * 1000 / (STEPS * ACCUMULATE)


def run(corpora, runs):
    print(f"\nThe slowest rank over the bound at 1 x {SEQ_LEN}, in the mean and the worst of {STEPS} steps")
    for (name, (source, options)), ranks in itertools.product(sources(corpora).items(), (8, 64)):
        tokens = STEPS * ACCUMULATE * ranks * SEQ_LEN
        shape = {"seq_len": SEQ_LEN, "batch_size": 1, "max_tokens": tokens, "val_fraction": 0}
        feed = LMDataModule(source, balance=True, **shape, **options).feed
        line = f"  {name}, {ranks} ranks: "
        if isinstance(source, Text):  # the shards have the same rows, and every rank would read them all
            costs = costs_of_rows(feed.data.rows("train"))
            for label, balance in (("without", False), ("with", True)):
                ratios = slowest_over_bound(feed, costs, ranks, balance)
                line += f"{label} {ratios.mean():.3f}, {ratios.max():.3f}; "
        milliseconds = statistics.median(added_milliseconds(feed, ranks) for _ in range(runs))
        print(f"{line}{milliseconds:.3f} ms a batch", flush=True)
