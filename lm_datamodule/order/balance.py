"""Deals the rows of one optimizer step to ranks and batches, so that the slowest rank finishes soonest.

Every rank works this out alone, so it is all in integers, with ties broken by position.
"""

import heapq
from typing import Literal

import numpy as np

from lm_datamodule.base.arrays import Ints

Cost = Literal["attention", "length"]
"""What a batch costs: the sum of its rows' attention, or, where padding is trimmed, the length of its longest row."""

_MOST_SWAPS = 32
_MOST_COMPARISONS = 1 << 17
"""This bounds the time for a step's swaps. With many rows, the first deal is nearly even without them."""


def deal(costs: Ints, ranks: int, batch_size: int, cost: Cost) -> Ints:
    """Return [batches, ranks, batch_size]: which of the step's rows stands in each place.

    Each rank has its costliest batch first, since under FSDP the ranks wait for each other in every batch.
    """
    order = np.argsort(-costs, kind="stable")
    has_several_batches = len(costs) > ranks * batch_size
    # Rows of similar lengths share a batch, which is then dealt whole. With one batch each, that would gain nothing.
    bundles = order.reshape(-1, batch_size if cost == "length" and has_several_batches else 1)
    hands = _even_hands(costs[bundles[:, 0]], ranks)
    return bundles[hands].reshape(ranks, -1, batch_size).transpose(1, 0, 2)


def rank_costs(costs: Ints, cost: Cost) -> Ints:
    """Return what a step costs each rank. `costs` are [batches, ranks, batch_size]."""
    by_batch: Ints = costs.max(2) * costs.shape[2] if cost == "length" else costs.sum(2)
    return by_batch.sum(0)  # type: ignore[no-any-return]


def _even_hands(costs: Ints, ranks: int) -> Ints:
    """Return [ranks, n]: equally many of these descending costs for each rank, as ascending indices."""
    size, hands = len(costs) // ranks, [list[int]() for _ in range(ranks)]
    with_room = [(0, rank) for rank in range(ranks)]
    for index, cost in enumerate(costs.tolist()):  # each goes to the rank that has the least so far
        load, rank = with_room[0]
        hands[rank].append(index)
        if len(hands[rank]) < size:
            heapq.heapreplace(with_room, (load + cost, rank))
        else:
            heapq.heappop(with_room)
    dealt = np.array(hands)
    for _ in range(min(_MOST_SWAPS, _MOST_COMPARISONS // (size * len(costs)))):
        if not _relieve_slowest(dealt, costs):
            break
    return np.sort(dealt)


def _relieve_slowest(hands: Ints, costs: Ints) -> bool:
    """Make the one swap with another rank that helps the slowest most. Return False if none saves a thousandth."""
    held = costs[hands]
    loads = held.sum(1)
    slowest = loads.argmax()
    moved = held[slowest, :, None, None] - held  # [its row, the other rank, that rank's row]
    savings = np.minimum(moved, (loads[slowest] - loads)[:, None] - moved)
    given, other, taken = np.unravel_index(savings.argmax(), savings.shape)
    if savings[given, other, taken] <= loads[slowest] // 1000:
        return False
    hands[slowest, given], hands[other, taken] = hands[other, taken], hands[slowest, given]
    return True
