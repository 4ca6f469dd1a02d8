"""Random plans, stopped and resumed at random on other ranks, against a reference that walks row by row."""

import collections
import itertools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

from lm_datamodule import ConfigError, LMDataModule, Mix
from lm_datamodule.base.hashing import order_key
from lm_datamodule.order.mixture import counts_before
from lm_datamodule.order.permutation import permute
from tests.support import counting

SEQ_LEN, FIRST_IDS = 8, {"a": 0, "b": 10_000, "c": 20_000}
LAYOUTS = [(1, 1), (2, 1), (3, 1), (1, 2), (2, 3), (6, 1)]  # ranks and accumulation; a step is a multiple of 6 lines


@dataclass
class Case:
    """Batch sizes are those of a whole optimizer step. With no weights, the source is "a" alone."""

    sizes: dict
    weights: list | None
    caps: dict
    batch_size: int
    phases: list
    skips: dict
    max_tokens: int

    def module(self, share):
        sources = {name: counting(SEQ_LEN * size + 1, FIRST_IDS[name]) for name, size in self.sizes.items()}
        source = sources["a"]
        if self.weights:
            later = [{"after_tokens": tokens, "weights": weights} for tokens, weights in self.weights[1:]]
            source = Mix(sources, weights=self.weights[0][1], phases=later, max_passes=self.caps)
        return LMDataModule(
            source,
            seq_len=SEQ_LEN,
            batch_size=self.batch_size // share,
            val_fraction=0,
            max_tokens=self.max_tokens,
            phases=[
                {"after_tokens": tokens, "seq_len": seq_len} | ({"batch_size": size // share} if size else {})
                for tokens, seq_len, size in self.phases
            ],
            skip=[{"step": step, "steps": steps} for step, steps in self.skips.items()],
        )


def random_case(rng):
    names = "abc"[: rng.randint(1, 3)]
    max_tokens = rng.randint(50, 2500)

    def some_tokens():
        return sorted(rng.sample(range(max_tokens), rng.randint(0, 3)))

    def some_weights():
        return {name: rng.randint(0, 4) for name in names} | {rng.choice(names): rng.randint(1, 4)}

    is_mix = len(names) > 1 or rng.random() < 0.3
    return Case(
        sizes={name: rng.randint(5, 90) for name in names},
        weights=[(tokens, some_weights()) for tokens in sorted({0, *some_tokens()})] if is_mix else None,
        caps={name: rng.choice([0.5, 1, 2.5, 6]) for name in names if is_mix and rng.random() < 0.5},
        batch_size=rng.choice([6, 12]),
        phases=[(tokens, rng.choice([2, 4, 8]), rng.choice([None, 12, 24])) for tokens in some_tokens()],
        skips={rng.randrange(12): rng.randint(1, 4) for _ in range(rng.randint(0, 2))},
        max_tokens=max_tokens,
    )


class RanOut(Exception):
    pass


class Reference:
    """Each step as lines of ids, and how many rows each source gave."""

    def __init__(self, case):
        self.case, self.given, self.tokens, self.steps = case, collections.Counter(), 0, []
        self.weights, self.turn = None, 0
        while self.tokens < case.max_tokens:
            begun = [phase[1:] for phase in case.phases if phase[0] <= self.tokens]
            seq_len, size = begun[-1] if begun else (SEQ_LEN, None)
            rows = size * seq_len // SEQ_LEN if size else case.batch_size
            for _ in range(rows * case.skips.get(len(self.steps), 0)):
                self.next_record()
            ids = []
            for _ in range(rows):
                ids += self.next_record()
                self.tokens += SEQ_LEN
            self.steps.append([ids[at : at + seq_len] for at in range(0, len(ids), seq_len)])

    def next_record(self):
        name = self.next_source() if self.case.weights else "a"
        lap, index = divmod(self.given[name], self.case.sizes[name])
        self.given[name] += 1
        key = order_key(0, name if self.case.weights else "")
        first = FIRST_IDS[name] + SEQ_LEN * int(permute(np.array([index]), self.case.sizes[name], key, lap)[0])
        return list(range(first, first + SEQ_LEN))

    def next_source(self):
        planned = [weights for tokens, weights in self.case.weights if tokens <= self.tokens][-1]
        caps = {name: int(passes * self.case.sizes[name]) for name, passes in self.case.caps.items()}
        left = {name: own for name, own in planned.items() if own and self.given[name] < caps.get(name, math.inf)}
        if not left:
            raise RanOut
        weights = {name: own // math.gcd(*left.values()) for name, own in left.items()}
        self.weights, self.turn = weights, self.turn + 1 if weights == self.weights else 0
        before, after = (counts_before(turn, list(weights.values())) for turn in (self.turn, self.turn + 1))
        return next(name for name, then, now in zip(weights, before, after) if now > then)


def leg(case, state, ranks, accumulate, steps):
    """Up to so many steps on all ranks, and a module of rank 0 after them."""
    by_rank = []
    for rank in reversed(range(ranks)):
        data = case.module(ranks * accumulate)
        if state:
            data.load_state_dict(state)
        data.setup("fit", rank=rank, world_size=ranks, accumulate=accumulate)
        by_rank.insert(0, list(itertools.islice(data.train_dataloader(), steps * accumulate)))
    assert all(batch["targets"].equal(batch["input_ids"] + 1) for batches in by_rank for batch in batches)
    assert all(batch["loss_divisor"] == batch["targets"].numel() for batches in by_rank for batch in batches)
    lines = [[line for batch in batches for line in batch["input_ids"].tolist()] for batches in zip(*by_rank)]
    return [[*itertools.chain(*lines[at : at + accumulate])] for at in range(0, len(lines), accumulate)], data


def fitting_layouts(case):
    """Those in which each batch of all ranks is whole rows."""
    rows = [size * seq_len // SEQ_LEN for _, seq_len, size in case.phases if size]
    return [(ranks, accumulate) for ranks, accumulate in LAYOUTS if all(own % accumulate == 0 for own in rows)]


@pytest.mark.parametrize("seed", range(120))
def test_a_random_plan_gives_the_steps_of_the_reference(seed):
    rng = random.Random(seed)
    case = random_case(rng)
    try:
        reference = Reference(case)
    except RanOut:
        with pytest.raises(ConfigError, match="max_passes leaves too little"):
            leg(case, None, 1, 1, 1)
        return
    found, state = [], None
    while len(found) < len(reference.steps):
        ranks, accumulate = rng.choice(fitting_layouts(case))
        steps, data = leg(case, state, ranks, accumulate, rng.randint(1, 12))
        assert steps and len(data.train_dataloader()) == len(reference.steps) * accumulate
        found, state = found + steps, data.state_dict()
    assert found == reference.steps
    assert data.tokens_seen == reference.tokens and not list(data.train_dataloader())
    for step in rng.sample(range(len(found)), min(3, len(found))):
        assert [row.input_ids for row in data.trace(step)] == found[step]

    for name, size in case.sizes.items():
        own = [id for step in found for line in step for id in line if 0 <= id - FIRST_IDS[name] < 10_000]
        assert len(own) <= case.caps.get(name, math.inf) * size * SEQ_LEN
        if not case.skips:  # which hide where a pass ends
            passes = [own[at : at + size * SEQ_LEN] for at in range(0, len(own), size * SEQ_LEN)]
            assert all(len(set(ids)) == len(ids) for ids in passes)
