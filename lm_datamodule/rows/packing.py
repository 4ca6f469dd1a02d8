"""Which examples share a row. The plan is part of the stored format: checkpoints imply it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Array, Ints, edges_of, ragged, runs_of_about, sums_between
from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.permutation import permute

_EXACT_ROOM = 4096  # a longer row is filled greedily until about this much is left, which bounds the search
_AT_ONCE = 1 << 15  # so many examples are handled at a time, which bounds the memory and stays in the processor's cache


def pack(lengths: Array, capacity: int) -> tuple[Array, Ints]:
    """The numbers of the examples in row order, in a narrow dtype, and the edges between rows.

    Rows are planned as patterns of lengths, from the histogram alone. Then the examples of each length are dealt to
    their slots in a fixed random order, and the rows are put in one.
    """
    if not len(lengths):
        return np.empty(0, np.int64), edges_of([])
    lengths = lengths.astype(np.min_scalar_type(capacity), copy=False)  # NumPy sorts 16-bit keys by radix
    histogram = np.bincount(lengths)
    patterns, repeats = zip(*_patterns(histogram.tolist(), capacity))
    pattern_of_row = np.arange(len(patterns)).repeat(repeats)[np.concatenate([*_shuffled(sum(repeats), "rows")])]
    pattern_edges, pattern_slots = edges_of(list(map(len, patterns))), np.concatenate(patterns).astype(lengths.dtype)
    row_sizes = np.diff(pattern_edges)[pattern_of_row]
    row_edges = edges_of(row_sizes)

    # Each length has a queue of its examples, and those lie one after the other.
    queues, tails = np.empty(len(lengths), np.min_scalar_type(len(lengths))), edges_of(histogram)[:-1]
    for examples in _shuffled(len(lengths), "examples"):
        queues[_next_places(tails, lengths[examples])] = examples
    members, heads = np.empty_like(queues), edges_of(histogram)[:-1]
    for low, high in runs_of_about(row_edges, _AT_ONCE):
        slots = pattern_slots[ragged(pattern_edges[pattern_of_row[low:high]], row_sizes[low:high])]
        members[row_edges[low] : row_edges[high]] = queues[_next_places(heads, slots)]
    return members, row_edges


def pack_runs(lengths: Array, edges: Ints, capacity: int) -> tuple[Ints, Ints]:
    """As `pack`, but the examples between two of `edges` stay together and in order."""
    runs, row_edges = pack(sums_between(lengths, edges), capacity)
    sizes = np.diff(edges)[runs]
    return ragged(edges[runs], sizes), edges_of(sizes)[row_edges]


def _shuffled(size: int, name: str) -> Iterator[Ints]:
    """A fixed permutation, a part at a time."""
    key = order_key("packing", name)
    return (permute(np.arange(at, min(at + _AT_ONCE, size)), size, key) for at in range(0, size, _AT_ONCE))


def _next_places(cursors: Ints, lengths: Array) -> Ints:
    """For each of `lengths` in turn, the place that the cursor of that length is at. The cursors move on."""
    counts, places = np.bincount(lengths, minlength=len(cursors)), np.empty(len(lengths), np.int64)
    places[lengths.argsort(kind="stable")] = ragged(cursors, counts)
    cursors += counts
    return places


def _patterns(counts: list[int], capacity: int) -> Iterator[tuple[list[int], int]]:
    """The longest example left, topped up as full as can be, and how often the examples left allow that row."""
    lengths = [length for length, count in enumerate(counts) if count]
    while lengths:
        pattern: list[int] = []
        room = capacity
        for longest in reversed(lengths):
            taken = min(counts[longest], max(not pattern, (room - _EXACT_ROOM) // longest))
            pattern += [longest] * taken
            counts[longest] -= taken
            room -= longest * taken
            if counts[longest] or room <= _EXACT_ROOM:
                break
        rest = _top_up(lengths, counts, room)
        for length in rest:
            counts[length] -= 1
        uses = Counter(pattern + rest)
        again = min(counts[length] // times for length, times in uses.items())
        for length, times in uses.items():
            counts[length] -= again * times
            if not counts[length]:
                del lengths[bisect_right(lengths, length) - 1]
        yield pattern + rest, again + 1


def _top_up(lengths: list[int], counts: list[int], room: int) -> list[int]:
    """The lengths with the largest sum that fits, using short ones only where long ones cannot reach it."""
    sums, mask = 1, (2 << room) - 1  # bit s of `sums` says that some of the examples so far add up to s
    steps = []
    for at in range(bisect_right(lengths, room) - 1, -1, -1):
        length = lengths[at]
        for _ in range(min(counts[length], room // length)):
            if (more := (sums | sums << length) & mask) == sums:
                break
            steps.append((length, sums))
            sums = more
        if sums >> room:
            break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(steps):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen[::-1]
