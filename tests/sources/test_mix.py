import collections

import pytest

from lm_datamodule import QA, Chars, ConfigError, DataError, LMDataModule, Mix, ResumeError, Text
from tests.support import byte_tokenizer, counting, firsts, jsonl, module, rows, spelt, write
from tests.training import fit, on_ranks

ROWS = {"a": 100, "b": 60, "c": 7}


def mix(weights, batch_size=4, seed=0, **options):
    """The first id of a row says which source it is of: a from 0, b from 1000, c from 2000."""
    sources = {name: counting(4 * ROWS[name] + 1, first=1000 * "abc".index(name)) for name in weights}
    return LMDataModule(
        Mix(sources, weights=weights, **options), seq_len=4, batch_size=batch_size, val_fraction=0, seed=seed
    )


def by_source(found):
    sources = collections.defaultdict(list)
    for row in found:
        sources["abc"[row // 1000]].append(row)
    return sources


def test_shares_are_exact_and_source_ids_say_whose_a_row_is():
    data = mix({"b": 1, "a": 3})
    batches = list(data.train_dataloader())
    assert len(batches) == 40 and all(sorted(batch["source_ids"].tolist()) == [0, 1, 1, 1] for batch in batches)
    assert [data.source_names[i] for i in rows(batches, "source_ids")] == [
        "abc"[row // 1000] for row in firsts(batches)
    ]


def test_by_default_an_epoch_is_every_row_once():
    data = module(Mix({"a": counting(41), "b": counting(21, first=1000)}), shuffle=True)
    assert sorted(firsts(data.train_dataloader())) == [*range(0, 40, 4), *range(1000, 1020, 4)]


def test_unshuffled_sources_interleave():
    data = module(Mix({"a": counting(13), "b": counting(9, first=1000)}, weights={"a": 1, "b": 1}, epoch_rows=8))
    assert firsts(data.train_dataloader()) == [0, 1000, 4, 1004, 8, 1000, 0, 1004]


def test_a_source_that_runs_out_starts_a_new_order_and_nothing_sits_out():
    own = by_source(fit(mix({"a": 1, "c": 1}, epoch_rows=15), max_epochs=7).rows)["c"]
    laps = [own[at : at + 7] for at in range(0, 42, 7)]
    assert all(sorted(lap) == list(range(2000, 2028, 4)) for lap in laps) and len(set(map(tuple, laps))) == 6


def test_phases_change_the_weights_on_time():
    phases = [{"after_tokens": 40, "weights": {"a": 0, "b": 1}}, {"after_tokens": 62, "weights": {"a": 1, "b": 0}}]
    found = firsts(mix({"a": 1, "b": 1}, phases=phases, epoch_rows=20).train_dataloader())
    assert "".join("ab"[row // 1000] for row in found) == "ababababab" + "bbbbbb" + "aaaa" and len(set(found)) == 20


def _leg(weights, batch_size, ckpt_path, save, steps):
    return fit(mix(weights, batch_size), ckpt_path, save, max_steps=steps).seen


@pytest.mark.parametrize("ranks", [1, 2])
def test_new_weights_at_resume_go_on_with_unseen_rows(ranks):
    orders = {name: firsts(mix({name: 1}, 1).train_dataloader()) for name in "ab"}
    legs = [({"a": 1, "b": 1}, None, "a.ckpt", 10), ({"a": 3, "b": 1}, "a.ckpt", None, 20)]
    found = []
    for weights, *rest in legs:
        seen = on_ranks(ranks, _leg, weights, 4 // ranks, *rest)
        found.append(by_source(row for step in zip(*seen) for own in step for row in own[3]))
    assert found == [{"a": orders["a"][:20], "b": orders["b"][:20]}, {"a": orders["a"][20:50], "b": orders["b"][20:30]}]


def test_sources_come_and_go_and_keep_their_cursors():
    found, last = [], None
    for leg, weights in enumerate(
        [{"a": 1, "b": 1}, {"c": 1, "a": 2}, {"a": 2, "c": 1}, {"b": 5, "a": 0}, {"b": 1, "a": 1}]
    ):
        data = mix(weights, 3)
        found += fit(data, last, last := f"{leg}.ckpt", max_steps=3 * leg + 3).rows
    for name, own in by_source(found).items():
        assert own == firsts(mix({name: 1}, 1).train_dataloader())[: len(own)]
    assert [change["position"] for change in data.state_dict()["changes"]] == [0, 9, 27, 36]


def test_planned_phases_survive_a_resume():
    phases = [{"after_tokens": 100, "weights": {"a": 1, "b": 4}}]
    unbroken = fit(mix({"a": 2, "b": 1}, phases=phases), max_steps=12).rows
    for stop in (3, 6, 7):
        fit(mix({"a": 2, "b": 1}, phases=phases), save="a.ckpt", max_steps=stop)
        assert fit(mix({"a": 2, "b": 1}, phases=phases), "a.ckpt", max_steps=12).rows == unbroken[4 * stop :]


def test_a_source_whose_data_changed_is_named():
    state = mix({"a": 1, "b": 1}).state_dict()
    changed = module(Mix({"b": counting(50)}), shuffle=True)
    with pytest.raises(ResumeError, match='in source "b", the data changed'):
        changed.load_state_dict(state)


def test_text_mixes_with_packed_examples():
    sources = {
        "text": Text(write("a.txt", "abcdefg")),
        "qa": QA(jsonl("a.jsonl", [{"question": "q", "answer": "a"}] * 2), pack=True),
    }
    (batch,) = module(Mix(sources), seq_len=7, batch_size=2, tokenizer=byte_tokenizer()).train_dataloader()
    assert [spelt(row) for row in batch["input_ids"]] == ["q\naq\na|", "abcdefg"]
    assert [spelt(row) for row in batch["targets"]] == [".a|.a|.", "bcdefg|"]
    assert batch["document_ids"].tolist() == [[0, 0, 0, 1, 1, 1, 2], [0] * 7]
    assert batch["padding_mask"].sum(1).tolist() == [1, 0] and batch["num_targets"] == 11


def test_sources_must_share_a_vocabulary():
    path = write("a.txt", "some text")
    with pytest.raises(ConfigError, match='"text" .50257 ids. and "chars" .128 ids. have different'):
        module(Mix({"text": Text(path), "chars": Chars(path)}))
    with pytest.raises(ConfigError, match="different"):
        module(Mix({"chars": Chars(path), "ids": counting(9, vocab_size=200)}))
    with pytest.raises(ConfigError, match="Set tokenizer.*wrote the ids"):
        module(Mix({"text": Text(path), "ids": counting(9)}))
    assert module(Mix({"ids": counting(9), "chars": Chars(path)})).vocab_size == 128
    with pytest.raises(DataError, match="outside the vocabulary"):
        list(module(Mix({"ids": counting(9, first=500), "chars": Chars(path)})).train_dataloader())


def test_a_source_with_no_rows_needs_the_weight_0():
    sources = {"a": counting(9), "b": counting(3, first=50)}
    with pytest.raises(DataError, match='Mix source "b": 3 training tokens give 0 rows'):
        module(Mix(sources))
    assert firsts(module(Mix(sources, weights={"a": 1, "b": 0})).train_dataloader()) == [0, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"web": 1, "cod": 1}}, 'Did you mean "code"'),
        ({"weights": {"web": 1}}, 'no weight for "code"'),
        ({"weights": {"web": 0, "code": 0}}, "not all 0"),
        ({"weights": {"web": "1", "code": 1}}, "weights must be a mapping"),
        ({"weights": {"web": 1, "code": 1}, "temperature": 2}, "weights or temperature"),
        ({"temperature": 0}, "must be above 0"),
        ({"max_passes": {"cod": 1}}, 'Did you mean "code"'),
        ({"max_passes": 0}, "must be above 0"),
        ({"phases": [{"after_token": 1}]}, 'Did you mean "after_tokens"'),
        ({"phases": [{"after_tokens": 5, "weights": {"web": 1, "code": 1}}] * 2}, "above the one before"),
    ],
)
def test_bad_weights_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Mix({"web": Text("a"), "code": Text("b")}, **options)


def test_restart_starts_only_the_changed_source_and_phases_keep_their_place():
    def annealed(first_of_b, **options):
        sources = {"a": counting(401), "b": counting(241, first=first_of_b)}
        phases = [{"after_tokens": 40, "weights": {"a": 1, "b": 3}}]
        return module(Mix(sources, weights={"a": 9, "b": 1}, phases=phases), batch_size=4, **options)

    before = by_source(fit(annealed(1000), save="a.ckpt", max_steps=5).rows)
    with pytest.warns(UserWarning, match='in source "b", the data changed.*starts afresh'):
        model = fit(restarted := annealed(2000, on_change="restart"), "a.ckpt", save="b.ckpt", max_steps=7)
    found = by_source(model.rows + fit(annealed(2000), "b.ckpt", max_steps=9).rows)
    assert before["a"] + found["a"] == list(range(0, 4 * len(before["a"]) + 16, 4))
    assert found["c"] == list(range(2000, 2048, 4)) and model.seen[0][:3] == (0, 5, 5)
    assert {(row.source, row.row is None) for row in restarted.trace(4)} == {("a", False), ("b", True)}
    assert [row.input_ids for row in restarted.trace(5)] == model.inputs[0]


def test_phases_count_tokens_through_a_change_of_seq_len():
    def phased(seq_len):
        phases = [{"after_tokens": 64, "weights": {"a": 0, "b": 1}}]
        source = Mix({"a": counting(401), "b": counting(241, first=1000)}, weights={"a": 1, "b": 0}, phases=phases)
        return module(source, seq_len=seq_len, on_change="restart")

    fit(phased(4), save="a.ckpt", max_steps=10)
    with pytest.warns(UserWarning, match="seq_len was 4"):
        assert fit(phased(8), "a.ckpt", max_steps=15).rows == [0, 8, 16, 1000, 1008]


def test_a_resumed_epoch_that_is_past_its_last_whole_step_ends():
    def mixed():
        return module(Mix({"a": counting(401)}, epoch_rows=10))

    fit(mixed(), save="a.ckpt", max_steps=8)
    resumed = fit(mixed(), "a.ckpt", max_epochs=2, accumulate_grad_batches=4)
    assert resumed.seen == [(1, i, 8 + i // 4, [32 + 4 * i]) for i in range(8)]


def test_no_file_that_is_named_for_evaluation_may_train_under_any_name():
    held, other = write("held.txt", "held out text"), write("other.txt", "other text")
    with pytest.raises(ConfigError, match="copy.txt is val data, but the same content trains as .*held.txt"):
        module(Text([other, held], val_path=write("copy.txt", "held out text")))
    with pytest.raises(ConfigError, match="b.bin is test data"):
        module(counting(9, name="a.bin", test_path=counting(9, name="b.bin").path))
    sources = {"a": Text(other, val_path=held), "b": Text(held)}
    with pytest.raises(ConfigError, match='in source "a", .* is val data, but in source "b", the same content'):
        module(Mix(sources))
    assert module(Mix(sources, weights={"a": 1, "b": 0}), seq_len=2).val_dataloader()


def test_sources_that_hold_out_different_parts_of_one_file_are_pointed_out():
    sources = {"a": counting(401), "b": counting(401, val_path=counting(9, 500).path)}
    with pytest.warns(UserWarning, match='"a" and "b" both read .*ids_0_401.bin, but hold out different parts'):
        module(Mix(sources), val_fraction=0.1)


@pytest.mark.parametrize(("temperature", "shares"), [(1, (16, 1)), (2, (4, 1)), (4, (2, 1)), (0.5, (256, 1))])
def test_a_temperature_sets_the_weights_by_size(temperature, shares):
    sources = {"a": counting(4 * 160 + 1), "b": counting(4 * 10 + 1, first=1000)}
    found = by_source(
        firsts(module(Mix(sources, temperature=temperature, epoch_rows=sum(shares) * 3)).train_dataloader())
    )
    assert (len(found["a"]), len(found["b"])) == (3 * shares[0], 3 * shares[1])


def test_a_source_leaves_at_its_cap_and_comes_back_if_that_is_raised():
    def capped(passes):
        return mix({"a": 2, "b": 1, "c": 3}, batch_size=3, max_passes={"c": passes}, epoch_rows=60)

    found = "".join("abc"[row // 1000] for row in fit(capped(2), save="a.ckpt", max_epochs=1).rows)
    assert found.count("c") == 14 and collections.Counter(found[30:]) == {"a": 20, "b": 10}
    assert len(by_source(fit(capped(3), "a.ckpt", max_epochs=2).rows)["c"]) == 7
