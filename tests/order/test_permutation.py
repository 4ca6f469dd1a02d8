import collections

import numpy as np
import pytest

from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.permutation import permute
from lm_datamodule.order.shuffle import Locality, Shuffle


def reference(index, size, key, pass_number):
    """The same network on Python integers, with a plain modulo."""
    mask, (golden, first, second) = 2**64 - 1, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

    def scramble(word):
        word = word * first & mask
        return (word ^ word >> 32) * second & mask

    height = max(4, next(h for h in range(int(size**0.5) - 1, size + 2) if h > 0 and h * h >= size))
    width = max(4, -(-size // height))
    seed = scramble(scramble(pass_number + key & mask) + golden & mask)
    while True:
        (left, right), sizes = divmod(index, width), (height, width)
        for number in range(6):
            step = (scramble(right + seed + (number + 1) * golden & mask) >> 32) * sizes[number % 2] >> 32
            left, right = right, (left + step) % sizes[number % 2]
        if (index := left * width + right) < size:
            return index


@pytest.mark.parametrize("size", sorted({2**k + d for k in range(18) for d in (-1, 0, 1)} - {0}))
def test_it_is_a_bijection(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, order_key(size))), np.arange(size))


def test_it_matches_a_slow_reference_at_any_size():
    rng = np.random.default_rng(0)
    for size in [1, 2, 3, 17, 1000, 2**31 + 1, 2**32 + 5, 10**12]:
        indices, pass_numbers, key = rng.integers(0, size, 50), rng.integers(0, 10**9, 50), order_key(size)
        expected = [reference(int(i), size, key, int(pass_number)) for i, pass_number in zip(indices, pass_numbers)]
        assert permute(indices, size, key, pass_numbers).tolist() == expected


def test_neighbours_and_laps_are_unrelated():
    size = 100_000
    one, two = (permute(np.arange(size), size, order_key(0), pass_number) for pass_number in (0, 1))
    for a, b in [(one, np.arange(size)), (one[1:], one[:-1]), (one, two), (one[317:], one[:-317])]:
        cells = np.histogram2d(a, b, 20)[0]
        assert 250 < ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 500  # chi-squared, 361 degrees of freedom


def test_every_order_of_a_few_rows_is_about_as_likely():
    pass_numbers = np.arange(24_000).repeat(4)
    orders = permute(np.tile(np.arange(4), 24_000), 4, order_key(1), pass_numbers).reshape(-1, 4)
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24 and all(850 < count < 1150 for count in counts.values())


def test_a_local_order_reads_a_group_of_shards_at_a_time():
    edges = np.array([0, 10, 13, 40, 41, 60, 80, 100])
    shuffle = Shuffle(100, order_key(0), Locality(edges, 3))
    groups = []
    for pass_number in range(4):
        order = shuffle.rows(np.arange(100), pass_number)
        assert sorted(order) == list(range(100))
        shards = (edges.searchsorted(order, "right") - 1).tolist()
        by_first_use = list(dict.fromkeys(shards))
        size = int(np.diff(edges)[by_first_use[:3]].sum())
        assert set(shards[:size]) == set(by_first_use[:3]) and not set(shards[:size]) & set(shards[size:])
        assert sorted(shuffle.upcoming(0, pass_number)) == sorted(edges[by_first_use[:3]])
        assert len(shuffle.upcoming(size - 1, pass_number)) == 6
        groups.append(frozenset(by_first_use[:3]))
    assert len(set(groups)) > 1
