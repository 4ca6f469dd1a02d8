import numpy as np
import pytest

from lm_datamodule.rows.packing import pack


def filled(lengths, capacity):
    members, edges = pack(lengths, capacity)
    assert sorted(members) == list(range(len(lengths)))
    totals = np.add.reduceat(lengths[members], edges[:-1])
    assert totals.max() <= capacity
    return totals


@pytest.mark.parametrize("capacity", [512, 1024, 2048, 16384, 131072])
def test_typical_lengths_take_the_least_possible_rows(capacity):
    lengths = np.random.default_rng(0).lognormal(5, 0.35, 20_000).astype(np.int64).clip(1, 512)
    least = -(-lengths.sum() // capacity)
    assert len(filled(lengths, capacity)) <= max(least + 1, least * 1.002)


def test_any_lengths_are_each_placed_once():
    rng = np.random.default_rng(1)
    for _ in range(100):
        capacity = int(rng.choice([1, 2, 9, 100, 6000]))
        totals = np.sort(filled(rng.integers(1, capacity + 1, rng.integers(1, 80)), capacity))
        assert len(totals) == 1 or totals[0] + totals[1] > capacity


def test_neighbours_in_the_file_do_not_share_rows():
    members, _ = pack(np.full(10_000, 10), 100)
    assert (np.abs(np.diff(members)) < 10).mean() < 0.01


def test_the_plan_is_the_one_that_checkpoints_of_the_first_release_imply():
    members, edges = pack(np.arange(100_000) ** 2 % 97 + 1, 256)
    assert members[:4].tolist() == [15464, 89572, 81730, 28186] and len(edges) == 19_143
    assert members.astype(np.int64) @ np.arange(100_000) == 250018869759671 and edges.sum() == 961278376
