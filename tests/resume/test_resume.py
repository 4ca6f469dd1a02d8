"""Runs that were stopped and resumed, against runs that were not."""

import dataclasses
import itertools
import json
import os
import signal
import warnings
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lm_datamodule import QA, LMDataModule, Mix, ResumeError, Shards, Text
from tests.support import SMOL, byte_tokenizer, counting, firsts, jsonl, llmc, megatron, module, plain, write
from tests.training import Recorder, fit, forbid_warnings, on_ranks, trainer

HOOKS = ["train_epoch_start", "train_batch_start", "train_batch_end", "validation_end", "train_epoch_end"]


@pytest.fixture(autouse=True)
def no_warnings():
    forbid_warnings()


def data(rows=15, **options):
    """By default 7 batches an epoch, and a row that sits out."""
    source = counting(4 * rows + 1, val_path=counting(9, first=1000).path)
    return LMDataModule(source, **{"seq_len": 4, "batch_size": 2} | options)


def mix(**options):
    sources = {"a": counting(21, val_path=counting(9, first=1000).path), "b": counting(41, first=100)}
    return LMDataModule(Mix(sources, weights={"a": 2, "b": 1}), seq_len=4, batch_size=2, val_fraction=0, **options)


class SaveEverywhere(Callback):
    """Saves a checkpoint in every hook, and notes how many batches came before it."""

    def __init__(self):
        self.saved = []
        for hook in [*HOOKS, "validation_batch_start"]:
            setattr(self, f"on_{hook}", self._save)

    def _save(self, trainer, model, *_, **__):
        if not trainer.sanity_checking:
            self.saved.append((f"{len(self.saved)}.ckpt", trainer.global_step))
            trainer.save_checkpoint(self.saved[-1][0])


def assert_continues(unbroken, resumed, step):
    """On batches, epochs, batch indices, steps, logged steps and weights."""
    first = next((i for i, (_, _, at, _) in enumerate(unbroken.seen) if at >= step), len(unbroken.seen))
    assert resumed.seen == unbroken.seen[first:] and resumed.steps == unbroken.steps[first:]
    assert resumed.weight.equal(unbroken.weight)


class CountsSteps(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 21
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("make", "model", "options"),
    [
        (data, Recorder, {"max_epochs": 3}),
        (data, Recorder, {"max_steps": 17}),
        (data, CountsSteps, {"max_epochs": 3}),
        (data, Recorder, {"max_epochs": 3, "accumulate_grad_batches": 3}),
        (data, Recorder, {"max_steps": 9, "accumulate_grad_batches": 2, "val_check_interval": 3}),
        (data, Recorder, {"max_epochs": 3, "limit_train_batches": 4, "limit_val_batches": 0}),
        (data, Recorder, {"max_steps": 16, "val_check_interval": 5, "check_val_every_n_epoch": None}),
        (data, Recorder, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (data, Recorder, {"max_epochs": 3, "overfit_batches": 2}),
        (mix, Recorder, {"max_epochs": 3, "limit_train_batches": 5, "accumulate_grad_batches": 2}),
    ],
)
def test_every_checkpoint_of_a_run_resumes_exactly(make, model, options):
    saver = SaveEverywhere()
    unbroken = fit(make(), model=model(), callbacks=[saver], **options)
    assert len(saver.saved) > 20
    for path, step in saver.saved:
        resumed = fit(make(), path, model=model(), **options)
        assert_continues(unbroken, resumed, step)
        assert resumed.evaluated == unbroken.evaluated[len(unbroken.evaluated) - len(resumed.evaluated) :]


def test_a_checkpoint_between_the_fetch_of_a_batch_and_its_step_skips_nothing():
    class Saves(Recorder):
        def on_before_batch_transfer(self, batch, _):
            if self.trainer.training:
                self.trainer.save_checkpoint(f"{self.global_step}.ckpt")
            return batch

    warnings.filterwarnings("ignore", "You have overridden `on_before_batch_transfer`")
    unbroken = fit(data(), model=Saves(), max_epochs=2)
    for step in (5, 6, 7):  # 6 is the epoch's last
        assert_continues(unbroken, fit(data(), f"{step}.ckpt", max_epochs=2), step)


class SavesAfterEachUpdate(Recorder):
    """As a signal handler can, such as the one that requeues a SLURM job."""

    def __init__(self, moment, manual=False):
        super().__init__()
        self.moment, self.automatic_optimization, self.saved = moment, not manual, []

    def save(self, moment):
        if moment == self.moment:
            self.saved.append(f"{len(self.saved)}.ckpt")
            self.trainer.save_checkpoint(self.saved[-1])

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        optimizers[0].register_step_post_hook(lambda *_: self.save("inside the optimizer"))
        return (optimizers, schedulers) if self.automatic_optimization else optimizers

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.save("after the optimizer")

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            self.save("after the optimizer")
        return loss


@pytest.mark.parametrize("moment", ["inside the optimizer", "after the optimizer"])
@pytest.mark.parametrize(("manual", "accumulate"), [(False, 1), (False, 3), (True, 1)])
def test_a_checkpoint_between_an_update_and_the_end_of_its_batch_repeats_nothing(moment, manual, accumulate):
    warnings.filterwarnings("ignore", "When using `Trainer.accumulate_grad_batches")
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulate}
    unbroken = fit(data(), model=SavesAfterEachUpdate(moment, manual), **options)
    assert len(unbroken.saved) == (14 if accumulate == 1 else 6)
    for step, path in enumerate(unbroken.saved, 1):
        assert_continues(unbroken, fit(data(), path, model=SavesAfterEachUpdate(None, manual), **options), step)


class Stop(Callback):
    def __init__(self, how, batch):
        self.how, self.batch = how, batch

    def on_train_batch_start(self, trainer, model, *_):
        if len(model.seen) == self.batch and self.how == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        if len(model.seen) == self.batch and self.how == "should_stop":
            trainer.should_stop = True

    def on_exception(self, trainer, *_):
        trainer.save_checkpoint("stop.ckpt")

    def on_before_backward(self, trainer, model, _):
        if len(model.seen) == self.batch + 1 and self.how == "exception":
            raise OSError("a node failed")


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("how", ["exception", "sigterm", "should_stop", "max_steps"])
def test_every_way_to_stop_resumes_exactly(how, accumulate):
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulate}
    unbroken = fit(data(), **options)
    for batch in range(13):
        limit = {"max_steps": unbroken.seen[batch][2] + 1} if how == "max_steps" else {}
        stopped = trainer(callbacks=[Stop(how, batch)], **options | limit)
        if how in ("exception", "sigterm"):
            with pytest.raises((OSError, SIGTERMException)):
                stopped.fit(Recorder(), data())
        else:
            stopped.fit(Recorder(), data())
            stopped.save_checkpoint("stop.ckpt")
        assert_continues(unbroken, fit(data(), "stop.ckpt", **options), stopped.global_step)
        os.remove("stop.ckpt")


def test_a_run_resumed_after_every_step_on_changing_workers_is_the_unbroken_run():
    warnings.filterwarnings("ignore", "Checkpoint directory")
    unbroken, seen, last = fit(data(), max_steps=9, accumulate_grad_batches=2), [], None
    for step in range(1, 10):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        options = {"callbacks": [saver], "enable_checkpointing": True, "accumulate_grad_batches": 2}
        model = fit(data(num_workers=step % 3), last, max_steps=step, **options)
        seen, last = seen + model.seen, f"saved/step={step}.ckpt"
    assert seen == unbroken.seen and model.weight.equal(unbroken.weight)


def test_an_epoch_that_a_hook_ends_early_stays_ended():
    class EndsEarly(Recorder):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 3 else None

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    unbroken = fit(data(), model=EndsEarly(), max_epochs=3, callbacks=[saver], enable_checkpointing=True)
    checkpoint = torch.load("saved/epoch=0.ckpt") | {"callbacks": {}}
    torch.save(checkpoint, "0.ckpt")
    assert_continues(unbroken, fit(data(), "0.ckpt", model=EndsEarly(), max_epochs=3), 3)


@pytest.mark.parametrize("size", [1, 3, 4, 9])
@pytest.mark.parametrize("stop", [1, 4, 6])
def test_another_batch_size_goes_on_from_the_position(stop, size):
    orders = fit(data(batch_size=1), max_epochs=2).rows
    fit(data(), save="a.ckpt", max_steps=stop)
    resumed = fit(data(batch_size=size), "a.ckpt", max_epochs=2)
    rest = (15 - 2 * stop) // size
    assert resumed.rows == orders[2 * stop : 2 * stop + rest * size] + orders[15 : 15 + 15 // size * size]
    whole = [(epoch, index) for epoch in (0, 1) for index in range(15 // size)]
    assert [seen[:2] for seen in resumed.seen] == whole[15 // size - rest :]


def _leg(batch_size, ckpt_path, save, options):
    forbid_warnings()
    fitter, model, made = trainer(**options), Recorder(), data(31, batch_size=batch_size)
    fitter.fit(model, made, ckpt_path=ckpt_path)
    fitter.save_checkpoint(save)
    return model.seen, model.weight.tolist(), made.state_dict()


def joined(ranks):
    """The global batches."""
    return [(*step[0][:3], [row for own in step for row in own[3]]) for step in zip(*(seen for seen, _, _ in ranks))]


@pytest.mark.parametrize(("before", "after", "stop"), [(2, 1, 3), (1, 2, 5), (2, 3, 7)])
def test_other_ranks_get_the_same_global_batches(before, after, stop):
    unbroken = fit(data(31, batch_size=6), max_epochs=3)
    first = on_ranks(before, _leg, 6 // before, None, "a.ckpt", {"max_steps": stop})
    second = on_ranks(after, _leg, 6 // after, "a.ckpt", "b.ckpt", {"max_epochs": 3})
    assert joined(first) + joined(second) == unbroken.seen
    assert second[0][1] == pytest.approx(unbroken.weight.tolist(), abs=1e-12)
    assert all(state == ranks[0][2] for ranks in (first, second) for *_, state in ranks)


def test_accumulation_may_stand_in_for_ranks():
    unbroken = fit(data(16, batch_size=4), max_epochs=2)
    fit(data(16, batch_size=4), save="a.ckpt", max_steps=3)
    resumed = fit(data(16, batch_size=2), "a.ckpt", max_epochs=2, accumulate_grad_batches=2)
    assert resumed.rows == unbroken.rows[12:] and torch.allclose(resumed.weight, unbroken.weight)


def test_a_plain_loop_resumes_from_any_batch_on_any_ranks():
    def loop(batches, state=None, **place):
        made = data(batch_size=4 // place.get("world_size", 1))
        made.setup("fit", **place)
        if state:
            made.load_state_dict(state)
        loader, found = made.train_dataloader(), []
        while len(found) < batches:
            found += [firsts([batch]) for _, batch in zip(range(batches - len(found)), loader)]
        return found, made.state_dict()

    whole = loop(10)[0]
    for stop in range(10):
        state = loop(stop)[1]
        assert loop(10 - stop, state)[0] == whole[stop:]
        halves = [loop(10 - stop, state, rank=rank, world_size=2)[0] for rank in (0, 1)]
        assert [left + right for left, right in zip(*halves)] == whole[stop:]


def test_a_plain_loop_that_has_no_batch_left_in_its_epoch_goes_on_to_the_next():
    list(itertools.islice((made := data()).train_dataloader(), 6))
    (resumed := data(batch_size=4)).load_state_dict(made.state_dict())
    assert [(len(list(resumed.train_dataloader())), resumed.epoch) for _ in range(2)] == [(0, 1), (3, 2)]


def _through_distributed_checkpoint(names, batch_size, load, save):
    import torch.distributed.checkpoint as dcp

    torch.distributed.init_process_group("gloo")
    sources = {name: counting(401, first=1000 * "abc".index(name)) for name in names}
    made = LMDataModule(Mix(sources), seq_len=4, batch_size=batch_size, val_fraction=0)
    if load:
        dcp.load({"data": made}, checkpoint_id=load)
    found = firsts(itertools.islice(made.train_dataloader(), 3))
    dcp.save({"data": made}, checkpoint_id=save)
    return found, made.state_dict()


def test_the_state_goes_through_torch_distributed_checkpoint_with_other_ranks_and_sources():
    orders = {
        first: firsts(module(Mix({name: counting(401, first * 1000)}), shuffle=True).train_dataloader())
        for first, name in enumerate("abc")
    }
    found, last = [], None
    for ranks, names in [(2, "ab"), (1, "ac"), (2, "abc")]:
        results = on_ranks(ranks, _through_distributed_checkpoint, names, 6 // ranks, last, last := f"saved-{names}")
        found += [row for own, _ in results for row in own]
    assert len(results[0][1]["segments"]) == 3 and results[0][1]["cursor"]["step"] == 9
    assert sorted(found) == sorted(orders[0][:24] + orders[1][:15] + orders[2][:15])


def test_resuming_at_step_one_billion_replays_nothing():
    made = mix()
    state = made.state_dict()
    state["cursor"].update(step=10**9, batches=10**9, consumed=2 * 10**9, epoch=10**8, lap=10**8)
    made.load_state_dict(state)
    rows = firsts(made.train_dataloader())
    assert len(rows) == 14 and sum(row < 100 for row in rows) in (9, 10) and made.epoch == 10**8 + 1


def text_data(source=None, **options):
    source = source or Text("data")
    defaults = {"seq_len": 4, "batch_size": 2, "tokenizer": byte_tokenizer(), "val_fraction": 0.1}
    return LMDataModule(source, **defaults | options)


@pytest.fixture
def saved():
    write("data/a.txt", "the first file, " * 4)
    write("data/b.txt", "and the second. " * 4)
    fit(text_data(), save="a.ckpt", max_steps=3)
    return "a.ckpt"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 5}, "data: seq_len was 4 and is now 5\\. .*longest you may want"),
        ({"stride": 2}, "stride was 4 and is now 2"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"val_fraction": 0.2}, "val_fraction was 0.1 and is now 0.2"),
        ({"tokenizer": SMOL}, "vocabulary of the tokenizer"),
        ({"eos_token": "<end>"}, "eos_token was 256 and is now 259"),
        ({"source": Text("data", append_eos=False)}, "append_eos was True"),
        ({"source": Text(["data/b.txt", "data/a.txt"])}, "the data changed .*b.txt"),
        ({"source": Text("data/a.txt")}, "2 files then, 1 now"),
        ({"source": Mix({"a": Text("data/a.txt")})}, 'now a Mix, and none .* in source "a", the data changed'),
    ],
)
def test_a_change_to_the_training_rows_says_what_changed(saved, options, message):
    with pytest.raises(ResumeError, match=f'{message}.*on_change="restart".*load_from_checkpoint'):
        fit(text_data(**options), saved, max_steps=5)


@pytest.mark.parametrize("source", [Text("a.jsonl"), QA("a.jsonl", question="text")])
@pytest.mark.parametrize("merges", [("z y", "x z"), ("z y",)], ids=["as many tokens", "more tokens"])
def test_a_tokenizer_that_was_edited_is_noticed_and_named(source, merges):
    def made(*merges):
        spec = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes())
        spec["model"] |= {"vocab": {"x": 0, "y": 1, "z": 2, "xz": 3, "zy": 4, "Ċ": 5}, "merges": merges}
        spec["added_tokens"][0]["id"] = 6
        return module(source, tokenizer=write("t.json", json.dumps(spec)), seq_len=8)

    jsonl("a.jsonl", [{"text": "xzy" if len(merges) > 1 else "xz", "answer": "y"}] * 9)
    state = made("x z", "z y").state_dict()
    with pytest.raises(ResumeError, match="the tokenizer, or the release of its library, is another"):
        made(*merges).load_state_dict(state)


def test_the_checksum_does_not_depend_on_how_the_cache_divides_the_data(monkeypatch):
    paths = [jsonl(f"{i}.jsonl", ({"question": f"{i} {n}", "answer": "a" * 99} for n in range(300))) for i in range(3)]
    state = module(QA(paths), seq_len=128).state_dict()
    for name, value in [("file_input.PART_BYTES", 5000), ("inputs.SHARE_ABOVE", 1)]:
        monkeypatch.setattr(f"lm_datamodule.reading.{name}", value)
        assert module(QA(paths), seq_len=128).state_dict() == state


@pytest.mark.parametrize("stop", [0, 3, 7, 17])
def test_a_single_source_goes_on_as_part_of_a_mix(stop):
    def mixed():
        sources = {"new": counting(41, first=500), "old": data().source}
        return LMDataModule(Mix(sources, weights={"new": 1, "old": 1}), seq_len=4, batch_size=2, val_fraction=0)

    orders, alone = fit(data(batch_size=1), max_epochs=6).rows, data()
    before = fit(alone, save="a.ckpt", max_steps=stop) if stop else None
    (made := mixed()).load_state_dict(alone.state_dict())
    found = firsts(itertools.islice(made.train_dataloader(), 2))
    (resumed := mixed()).load_state_dict(made.state_dict())
    found += [row for _ in range(3) for row in firsts(resumed.train_dataloader())]
    old, first = [row for row in found if row < 500], stop // 7 * 15 + stop % 7 * 2
    assert len(old) > 20 and old == orders[first : first + len(old)]
    assert sorted([row for row in found if row >= 500][:10]) == list(range(500, 540, 4))
    assert [[row.input_ids for row in resumed.trace(step)] for step in range(stop)] == (before.inputs if stop else [])
    if stop:
        assert fit(mixed(), "a.ckpt", max_steps=stop + 9).rows == found[:18]


def test_added_files_are_refused_with_the_way_to_add_them(saved):
    write("data/c.txt", "a third one. " * 4)
    with pytest.raises(ResumeError, match="2 files then, 3 now.*make a Mix with the old files as one source"):
        fit(text_data(), saved, max_steps=5)
    source = Mix({"old": Text("data", exclude="c.txt"), "new": Text("data/c.txt")})
    assert len(fit(text_data(source), saved, max_steps=5).seen) == 2


def test_a_changed_shard_is_noticed():
    state = module(Shards(llmc("a.bin", range(50)))).state_dict()
    with pytest.raises(ResumeError, match="the data changed"):
        module(Shards(llmc("a.bin", range(1, 51)))).load_state_dict(state)


def test_an_edit_anywhere_in_a_local_shard_or_its_index_is_noticed(monkeypatch):
    def made(edited=0, first_document=10, **options):
        ids = [edited * (i == 3000) for i in range(20_000)]
        return module(Shards(megatron("m", [[ids[:first_document]], [ids[first_document:99]], [ids[99:]]])), **options)

    state = made().state_dict()
    made().load_state_dict(state)
    with pytest.raises(ResumeError, match="the data changed.*m.bin"):
        made(edited=1).load_state_dict(state)
    with pytest.raises(ResumeError, match="the data changed.*m.idx"):
        made(first_document=11).load_state_dict(state)
    monkeypatch.setattr("lm_datamodule.sources.context.HASHED_BYTES", 30_000)
    made().load_state_dict(state)  # past the limit there is less to compare, which is no change
    state = made(isolate_documents=True).state_dict()
    with pytest.raises(ResumeError, match="m.idx"):
        made(first_document=11, isolate_documents=True).load_state_dict(state)


def test_a_shard_is_hashed_once(monkeypatch):
    module(source := counting(99))
    monkeypatch.setattr("lm_datamodule.cache.memo.hash_file", lambda _: pytest.fail("it was hashed again"))
    assert "shards" in module(source).state_dict()["sources"][0]["evidence"]


def test_moved_files_a_new_cache_and_other_evaluation_options_resume(saved):
    unbroken = fit(text_data(), max_steps=9)
    os.rename("data", "moved")
    source = Text("moved", test_path=write("t.txt", "test"))
    resumed = fit(text_data(source, cache_dir="new", eval_stride=1, batch_format="dict"), saved, max_steps=9)
    assert_continues(unbroken, resumed, 3)


def test_restart_keeps_the_step_count_and_starts_the_data_afresh(saved):
    fresh = fit(text_data(seq_len=8), max_epochs=2)
    with pytest.warns(UserWarning, match="seq_len was 4.*starts afresh"):
        restarted = fit(text_data(seq_len=8, on_change="restart"), saved, save="b.ckpt", max_steps=6)
    assert restarted.seen == [(epoch, index, step + 3, rows) for epoch, index, step, rows in fresh.seen[:3]]
    assert fit(text_data(seq_len=8), "b.ckpt", max_epochs=2).inputs == fresh.inputs[3:]


def test_a_checkpoint_with_no_data_state_is_never_taken_for_one(saved):
    class Renamed(LMDataModule):
        pass

    options = {"seq_len": 4, "batch_size": 2, "tokenizer": byte_tokenizer(), "val_fraction": 0.1}
    with pytest.raises(ResumeError, match="no data state under .*Renamed"):
        fit(Renamed(Text("data"), **options), saved, max_steps=5)
    with pytest.warns(UserWarning, match="no data state"):
        restarted = fit(Renamed(Text("data"), on_change="restart", **options), saved, max_epochs=2)
    assert restarted.seen[0][1:3] == (0, 3) and restarted.inputs == fit(text_data(), max_epochs=1).inputs


def test_a_checkpoint_evaluates_on_other_data_but_not_another_vocabulary(saved):
    other = text_data(QA(jsonl("a.jsonl", [{"question": f"{i}", "answer": "a"} for i in range(50)])), seq_len=8)
    assert trainer().validate(Recorder(), other, ckpt_path=saved, verbose=False)[0]["mean"] == (97 + 256) / 2
    assert fit(other, max_steps=1).seen[0][:3] == (0, 0, 0)
    with pytest.raises(ResumeError, match="cannot be evaluated.*260 ids then, 50257 now"):
        trainer().validate(Recorder(), text_data(tokenizer="gpt2"), ckpt_path=saved)


def test_load_from_checkpoint_goes_on_where_the_data_stood():
    unbroken = fit(data(), max_epochs=2)
    fit(data(), save="a.ckpt", max_steps=3)
    assert_continues(unbroken, fit(LMDataModule.load_from_checkpoint("a.ckpt"), "a.ckpt", max_epochs=2), 3)
    assert fit(LMDataModule.load_from_checkpoint("a.ckpt"), max_epochs=2).rows == unbroken.rows[6:]
    assert firsts(LMDataModule.load_from_checkpoint("a.ckpt").train_dataloader()) == unbroken.rows[6:14]
    other = LMDataModule.load_from_checkpoint("a.ckpt", seq_len=2)
    assert trainer().validate(Recorder(), other, verbose=False)[0]["mean"] == 1004.5


def test_a_state_that_one_trainer_restored_is_not_taken_up_by_the_next():
    fit(data(), save="a.ckpt", max_steps=5)
    assert not fit(made := data(), "a.ckpt", max_steps=5).seen
    assert fit(made, max_steps=2).seen == fit(data(), max_steps=2).seen


def test_an_object_must_be_passed_again(saved):
    with pytest.raises(ValueError, match="Pass tokenizer= again"):
        LMDataModule.load_from_checkpoint(saved)
    loaded = LMDataModule.load_from_checkpoint(saved, tokenizer=byte_tokenizer())
    assert plain(loaded.train_dataloader()) == plain(text_data().train_dataloader())[3:]
    assert dataclasses.asdict(loaded.source) == dataclasses.asdict(Text("data"))


def test_a_state_from_a_later_release_or_from_elsewhere_is_refused():
    with pytest.raises(ResumeError, match="version 99"):
        data().load_state_dict(data().state_dict() | {"version": 99})
    with pytest.raises(ResumeError, match="not a whole"):
        data().load_state_dict({"position": 3})
