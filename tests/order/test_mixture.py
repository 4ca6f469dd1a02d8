import numpy as np
import pytest

from lm_datamodule.order.mixture import counts_before, interleave, whole_weights


def sources_at(positions, weights):
    sources = np.empty(len(positions), int)
    for source, (where, _) in enumerate(interleave(positions, weights)):
        sources[where] = source
    return sources


@pytest.mark.parametrize(("count", "bound"), [(3, 2), (32, 5)])
def test_every_prefix_is_near_its_shares(count, bound):
    rng = np.random.default_rng(count)
    for _ in range(20):
        weights = list(whole_weights({f"{i:02}": float(w) for i, w in enumerate(rng.random(count) ** 4)}).values())
        drawn = np.eye(count)[sources_at(np.arange(5000), weights)].cumsum(0)
        assert np.abs(drawn - np.arange(1, 5001)[:, None] * (np.array(weights) / sum(weights))).max() < bound


def test_whole_weights_give_exact_shares_in_every_window():
    sources = sources_at(np.arange(200), [5, 1, 3, 2])
    for start in range(180):
        assert np.bincount(sources[start : start + 11]).tolist() == [5, 1, 3, 2]


def test_far_positions_agree_with_exact_arithmetic():
    weights = list(whole_weights({"a": 1 / 3, "b": 2e-9, "c": 0.123456789012345}).values())
    positions = 10**14 + np.arange(300)
    for source, (where, counts) in enumerate(interleave(positions, weights)):
        for position, count in zip(positions[where].tolist(), counts.tolist()):
            assert counts_before(position, weights)[source] == count == counts_before(position + 1, weights)[source] - 1


def test_weights_are_reduced_and_sorted():
    assert list(whole_weights({"b": 0.7, "z": 0, "a": 0.3}).items()) == [("a", 3), ("b", 7)]
