"""Which examples share a row. The plan is part of the stored format: checkpoints imply it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Ints, edges_of, ragged
from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.permutation import permute

_EXACT_ROOM = 4096  # a longer row is filled greedily until about this much is left, which bounds the search


def pack(lengths: Ints, capacity: int) -> tuple[Ints, Ints]:
    """The examples in row order, and the edges between rows.

    Rows are planned as patterns of lengths, from the histogram alone. Then the examples of each length are dealt to
    their slots in a fixed random order, and the rows are put in one.
    """
    if not len(lengths):
        return lengths, edges_of([])
    patterns, repeats = zip(*_patterns(np.bincount(lengths).tolist(), capacity))
    sizes = np.array(list(map(len, patterns)))
    pattern_of_row = np.arange(len(patterns)).repeat(repeats)[_shuffled(sum(repeats), "rows")]
    narrow = np.min_scalar_type(capacity)  # NumPy sorts 16-bit keys by radix
    slots = np.concatenate(patterns).astype(narrow)[ragged(edges_of(sizes)[pattern_of_row], sizes[pattern_of_row])]
    examples = _shuffled(len(lengths), "examples")
    members = np.empty_like(examples)
    members[slots.argsort(kind="stable")] = examples[lengths.astype(narrow)[examples].argsort(kind="stable")]
    return members, edges_of(sizes[pattern_of_row])


def _shuffled(size: int, name: str) -> Ints:
    key, step = order_key("packing", name), 1 << 15  # steps that stay in the processor's cache
    return np.concatenate([permute(np.arange(at, min(at + step, size)), size, key) for at in range(0, size, step)])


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
