"""A Mix's sources are known at resume by what they are, and edits that do nothing are pointed out."""

import itertools
import json
import os
import warnings

import pytest

from lm_datamodule import LMDataModule, Mix, ResumeError
from lm_datamodule.order.plan import Plan
from tests.resume.test_states_of_release_2 import hashed, kinds, made, stored, write_files
from tests.sources.test_stream import corpus, streamed, take
from tests.support import counting, firsts


def mixed(state=None, weights=None, phases=None, **sources):
    weights = weights or dict.fromkeys(sources, 1)
    source = Mix({name: counting(401, first) for name, first in sources.items()}, weights=weights, phases=phases)
    data = LMDataModule(source, seq_len=4, batch_size=2, val_fraction=0)
    if state:
        data.load_state_dict(json.loads(json.dumps(state)))
    return data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("renamed", [{"z": 0, "b": 1000}, {"b": 0, "a": 1000}, {"x": 0, "y": 1000}])
def test_a_renamed_source_goes_on_with_its_next_row(renamed):
    expected = firsts(take(mixed(a=0, b=1000), 130))
    found = firsts(take(data := mixed(a=0, b=1000), 30))
    found += firsts(take(data := mixed(data.state_dict(), **renamed), 30))
    assert [row.input_ids[0] for row in data.trace(7)] == expected[14:16]
    assert found + firsts(take(mixed(data.state_dict(), **renamed), 70)) == expected


def test_a_source_may_take_the_name_of_one_that_leaves_and_both_keep_their_place():
    expected = firsts(take(mixed(a=0, b=1000), 60))
    found = firsts(take(data := mixed(a=0, b=1000), 20))
    found += firsts(take(data := mixed(data.state_dict(), a=1000), 10))
    found += firsts(take(mixed(data.state_dict(), back=0), 10))
    assert sorted(found) == sorted(expected[:80])


def test_a_second_source_with_the_same_files_is_a_new_one():
    take(data := mixed(a=0), 20)
    batches = take(mixed(data.state_dict(), weights={"a": 0, "again": 1}, a=0, again=0), 5)
    assert firsts(batches) == firsts(take(mixed(again=0), 5))


@pytest.mark.filterwarnings("ignore:The steps before")
def test_a_renamed_source_of_an_earlier_release_keeps_its_conventions():
    write_files()
    source = kinds()["mix"][0]

    def upper(by_name):
        return {name.upper(): value for name, value in by_name.items()}

    phases = [phase | {"weights": upper(phase["weights"])} for phase in source.phases]
    data = made("mix", Mix(upper(source.sources), weights=upper(source.weights), phases=phases))
    data.load_state_dict(stored("mix")["state"])
    assert hashed(take(data, 24)) == stored("mix")["following"]


def test_an_edit_of_weights_that_are_behind_the_run_draws_a_warning():
    def later(a):
        return [{"after_tokens": 80, "weights": {"a": a, "b": 1}}]

    early, late = (take(data := mixed(phases=later(2), a=0, b=1000), count) and data.state_dict() for count in (5, 20))
    with pytest.warns(UserWarning, match="were edited, which has no effect: the run is in the phase after 80 tokens"):
        mixed(late, {"a": 9, "b": 1}, later(2), a=0, b=1000).setup("fit")
    with warnings.catch_warnings(action="error"):
        for state, first, second in [(early, 9, 2), (late, 1, 2), (late, 1, 9), (late, 9, 9)]:
            mixed(state, {"a": first, "b": 1}, later(second), a=0, b=1000).setup("fit")


def test_two_local_files_of_a_stream_that_have_changed_places_are_noticed():
    take(data := streamed(corpus(), shuffle=False), 10)
    assert os.path.getsize("data/0.jsonl") == os.path.getsize("data/9.jsonl")
    for old, new in itertools.pairwise(["spare", "data/9.jsonl", "data/5.jsonl", "spare"]):
        os.rename(new, old)
    with pytest.raises(ResumeError, match="the first that differs is .*data/5.jsonl"):
        streamed(shuffle=False).load_state_dict(data.state_dict())


def test_the_work_of_planning_grows_with_the_phases_and_not_with_their_square(monkeypatch):
    calls, batching = [], Plan.batching
    monkeypatch.setattr(Plan, "batching", lambda *arguments: calls.append(1) or batching(*arguments))
    weights = [{"after_tokens": 100 * n, "weights": {"a": n % 5, "b": 1}} for n in range(1, 400)]
    shapes = [{"after_tokens": 100 * n + 50, "batch_size": 1 + n % 3} for n in range(400)]
    source = Mix({"a": counting(401), "b": counting(401, 1000)}, weights={"a": 1, "b": 1}, phases=weights)
    run = LMDataModule(source, seq_len=4, phases=shapes, max_tokens=50_000).summary().run
    assert len(run.phases) == 401 and len(calls) < 20 * 400
