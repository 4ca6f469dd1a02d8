"""The rest of Lightning."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner

from lm_datamodule import ConfigError, DataError, LMDataModule, Mix, Shards, Text
from tests.support import PROSE, ROOT, byte_tokenizer, counting, firsts, free_port, llmc, write
from tests.training import LOOPBACK, Recorder, fit, forbid_warnings, on_ranks, trainer


@pytest.fixture(autouse=True)
def no_warnings():
    forbid_warnings()


def data(**options):
    return LMDataModule(counting(101), **{"seq_len": 4, "batch_size": 2, "val_fraction": 0.2} | options)


def test_a_trainer_sees_what_a_plain_loop_sees():
    made = data()
    assert fit(data(), max_epochs=2).rows == firsts(made.train_dataloader()) + firsts(made.train_dataloader())


def test_each_limited_epoch_starts_a_new_order():
    whole, limited = fit(data(), max_epochs=2).rows, fit(data(), max_epochs=2, limit_train_batches=0.34).rows
    assert limited == whole[:6] + whole[18:24]


@pytest.mark.parametrize("as_mix", [False, True])
def test_overfit_batches_repeats_its_batches(as_mix):
    made = LMDataModule(Mix({"a": counting(101)}), seq_len=4, batch_size=2) if as_mix else data()
    rows = fit(made, max_epochs=3, overfit_batches=2).rows
    assert rows == rows[:4] * 3 and len(set(rows)) == 4


def test_a_new_trainer_starts_over_whatever_came_before():
    made = data()
    next(iter(made.train_dataloader()))
    assert len(fit(made, fast_dev_run=2).seen) == 2
    assert fit(made, max_steps=3).rows == fit(made, max_steps=3).rows == fit(data(), max_steps=3).rows


def test_a_second_fit_goes_on_with_the_next_epoch():
    made, model, fitter = data(), Recorder(), trainer(max_epochs=1)
    fitter.fit(model, made)
    fitter.validate(model, made, verbose=False)
    fitter.fit_loop.max_epochs = 2
    fitter.fit(model, made)
    assert model.seen == fit(data(), max_epochs=2).seen


def test_hooks_may_look_at_the_loader():
    def look(trainer, *_, **__):
        next(iter(trainer.datamodule.train_dataloader()), None)

    looker = Callback()
    for hook in (
        "fit_start",
        "train_start",
        "train_epoch_start",
        "train_batch_start",
        "train_batch_end",
        "validation_end",
    ):
        setattr(looker, f"on_{hook}", look)
    unbroken = fit(data(), max_epochs=2, accumulate_grad_batches=2)
    first = fit(data(), save="a.ckpt", max_steps=3, callbacks=[looker], accumulate_grad_batches=2)
    second = fit(data(), "a.ckpt", max_epochs=2, callbacks=[looker], accumulate_grad_batches=2)
    assert first.seen + second.seen == unbroken.seen and first.steps + second.steps == unbroken.steps


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_tuner_stops_at_the_size_of_the_data(mode):
    made, model, fitter = data(), Recorder(), trainer(max_epochs=1)
    size = Tuner(fitter).scale_batch_size(model, datamodule=made, mode=mode)
    assert 16 < size == made.batch_size == made.hparams.batch_size <= 19
    model.seen.clear()
    fitter.fit(model, made)
    assert model.seen == fit(data(batch_size=size), max_epochs=1).seen


def test_the_learning_rate_finder_consumes_nothing():
    made, model, fitter = data(), Recorder(), trainer(max_epochs=3)
    Tuner(fitter).lr_find(model, datamodule=made, num_training=20, update_attr=False)
    model.seen.clear()
    fitter.fit(model, made)
    assert model.seen == fit(data(), max_epochs=3).seen


class TrainsOnly(Recorder):
    validation_step = LightningModule.validation_step


@pytest.mark.parametrize("model", [Recorder, TrainsOnly])
def test_no_validation_split_at_all(model):
    fitted = fit(data(val_fraction=0), model=model(), max_epochs=1)
    assert len(fitted.seen) == 12 and not fitted.evaluated


def test_asking_for_a_split_that_is_not_there():
    with pytest.raises(ConfigError, match="no test split.*set test_fraction"):
        trainer().test(Recorder(), data())
    with pytest.raises(ConfigError, match="no val split"):
        trainer().validate(Recorder(), data(val_fraction=0))


def test_hparams_may_share_a_name_with_the_models():
    model = Recorder()
    model.save_hyperparameters({"batch_size": 99})
    assert len(fit(data(), model=model, max_steps=1, logger=CSVLogger("logs"), log_every_n_steps=1).seen) == 1


def test_it_pickles_as_paths_and_goes_on_from_where_it_stood():
    made = LMDataModule(Text(write("a.txt", PROSE)), tokenizer=byte_tokenizer(), seq_len=64, isolate_documents=True)
    next(iter(made.train_dataloader()))
    assert len(pickle.dumps(made)) < 30_000
    expected = firsts(copy.deepcopy(made).train_dataloader())
    assert firsts(pickle.loads(pickle.dumps(made)).train_dataloader()) == expected == firsts(made.train_dataloader())


class InOneReplica(Recorder):
    def configure_model(self):
        pass


def _on_a_mesh(replicas):
    strategy = ModelParallelStrategy(data_parallel_size=replicas, tensor_parallel_size=2)
    model = fit(data(batch_size=4 // replicas), save="sharded", model=InOneReplica(), max_steps=3, strategy=strategy)
    return [seen[3] for seen in model.seen]


def test_the_ranks_of_a_tensor_parallel_replica_get_the_same_batch():
    ranks = on_ranks(4, _on_a_mesh, 2)
    assert [row.input_ids[0] for row in data().trace(2, "sharded")] == ranks[0][2] + ranks[2][2]
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert [a + b for a, b in zip(ranks[0], ranks[2])] == [
        seen[3] for seen in fit(data(batch_size=4), max_steps=3).seen
    ]


def _disagreements():
    rank, messages = int(os.environ["RANK"]), []
    weighted = Mix({"a": counting(101), "b": counting(41, 500)}, weights={"a": 1, "b": 1 + rank})
    for made, options in [
        (data(seed=rank), {}),
        (LMDataModule(Shards(f"{rank}.bin"), seq_len=4), {}),
        (data(eval_tokens=4 + rank), {}),
        (LMDataModule(weighted, seq_len=4), {}),
        (data(batch_size=2 + rank), {}),
        (data(), {"accumulate_grad_batches": 1 + rank}),
    ]:
        with pytest.raises(DataError, match="Rank 1 has other data or options than rank 0") as caught:
            fit(made, max_steps=1, **options)
        messages.append(str(caught.value))
    return messages


def test_ranks_that_differ_are_refused_and_told_in_what():
    counting(101), counting(41, 500)
    for rank in (0, 1):
        llmc(f"{rank}.bin", [rank * (i == 3000) for i in range(20_000)])
    subjects = ["training data", "content of the shards", "evaluation", "weights", "batch_size", "accumulated"]
    for messages in on_ranks(2, _disagreements):
        assert all(subject in message for subject, message in zip(subjects, messages, strict=True))


def test_every_loader_has_the_dataset_that_xla_reads():
    made = data(test_fraction=0.1)
    loaders = [getattr(made, f"{name}_dataloader")() for name in ("train", "val", "test", "predict")]
    assert [len(loader.dataset) for loader in loaders] == [17, 5, 3, 3]


SCRIPT = """
import json, os, sys
from lm_datamodule import LMDataModule, Text
from tests.support import byte_tokenizer
from tests.training import Recorder, fit

class Reporter(Recorder):
    def on_train_end(self):
        with open(f"rank{self.global_rank}.json", "w") as file:
            json.dump(self.inputs, file)

if __name__ == "__main__":
    data = LMDataModule(Text("a.txt"), tokenizer=byte_tokenizer(), seq_len=8, batch_size=2)
    data.summary() if "--open" in sys.argv else None
    fit(data, "a.ckpt", model=Reporter(), max_steps=5, **json.loads(sys.argv[1]))
"""


@pytest.fixture
def launch():
    """Starts the script, which resumes a checkpoint. Afterwards its two ranks must have had the right rows."""
    write("a.txt", PROSE[:3000])
    write("script.py", SCRIPT)

    def one_rank():
        return LMDataModule(Text("a.txt"), tokenizer=byte_tokenizer(), seq_len=8, batch_size=4, cache_dir="own")

    expected = fit(one_rank(), max_steps=5).inputs[2:]
    fit(one_rank(), save="a.ckpt", max_steps=2)
    environment = {
        **os.environ,
        **LOOPBACK,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    yield lambda *words, **more: subprocess.Popen([sys.executable, *words], env=environment | more)
    with open("rank0.json") as first, open("rank1.json") as second:
        assert [a + b for a, b in zip(json.load(first), json.load(second))] == expected


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_own_launchers(launch, strategy):
    assert launch("script.py", json.dumps({"strategy": strategy, "devices": 2}), "--open").wait() == 0


@pytest.mark.parametrize("caches", [("one", "two"), ("shared", "shared")])
def test_two_torchrun_nodes(launch, caches):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    script = ["script.py", json.dumps({"devices": 1, "num_nodes": 2})]
    nodes = [
        launch("-m", "torch.distributed.run", *meeting, f"--node-rank={node}", *script, LM_DATAMODULE_CACHE=cache)
        for node, cache in enumerate(caches)
    ]
    assert [node.wait() for node in nodes] == [0, 0]
    assert all(len(os.listdir(f"{cache}/entries")) == 2 for cache in caches)


def _in_torch_distributed():
    loader = data().train_dataloader()  # made before there is a process group
    torch.distributed.init_process_group("gloo")
    return firsts(loader)


def test_with_no_trainer_the_ranks_come_from_torch_distributed():
    whole = firsts(data(batch_size=4).train_dataloader())
    assert on_ranks(2, _in_torch_distributed) == [
        [row for i, row in enumerate(whole) if i % 4 // 2 == r] for r in (0, 1)
    ]


def test_evaluation_inside_a_loop_or_a_fit_leaves_training_alone():
    made, rows = data(num_workers=1), []
    for batch in made.train_dataloader():
        rows += firsts([batch])
        trainer().validate(Recorder(), made, verbose=False)
    assert rows == firsts(data().train_dataloader())
    nested = Callback()
    nested.on_train_epoch_end = lambda outer, _: trainer().validate(Recorder(), outer.datamodule, verbose=False)
    options = {"max_epochs": 3, "limit_train_batches": 3}
    assert fit(data(), callbacks=[nested], **options).seen == fit(data(), **options).seen


def test_teardown_does_not_end_a_loop_in_silence():
    made = data(num_workers=1)
    with pytest.raises(RuntimeError, match="in the middle of a loop"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_datamodule.loading.loader.BLOCK_TOKENS", 8)
        for _ in made.train_dataloader():
            made.teardown()


def test_an_open_loop_follows_the_position_when_something_else_moves_it():
    whole, made = firsts(data().train_dataloader()), data()
    batches, start = iter(made.train_dataloader()), made.state_dict()
    assert firsts([next(batches), next(iter(made.train_dataloader())), next(batches)]) == whole[:6]
    made.load_state_dict(start)
    assert firsts(batches) == whole and made.epoch == 1


def test_a_loader_without_its_module_does_not_pretend_to_resume():
    with pytest.warns(UserWarning, match="saved by the DataModule"):
        fit(data().train_dataloader(), save="a.ckpt", model=TrainsOnly(), max_steps=3)
    with pytest.raises(ValueError, match="Pass the DataModule itself"):
        fit(data().train_dataloader(), "a.ckpt", model=TrainsOnly(), max_steps=5)


def test_trace_does_not_guess_at_a_run_in_other_processes():
    trainer().validate(Recorder(), made := data(), verbose=False)
    with pytest.raises(ConfigError, match="Pass checkpoint="):
        made.trace(0)


@pytest.mark.parametrize("argument", ["train_dataloaders", "datamodule"])
def test_a_trainer_of_pytorch_lightning_is_told_which_import_to_change(argument):
    import pytorch_lightning

    class Model(pytorch_lightning.LightningModule):
        training_step = Recorder.training_step

        def configure_optimizers(self):
            return torch.optim.SGD(torch.nn.Linear(1, 1).parameters())

    fitter = pytorch_lightning.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    with pytest.raises(ConfigError, match='change that to "import lightning.pytorch as pl"'):
        fitter.fit(Model(), **{argument: data()})
