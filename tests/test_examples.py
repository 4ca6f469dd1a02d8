import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

from tests.support import PROSE, ROOT, jsonl, write
from tests.training import LOOPBACK


def run_here(monkeypatch, name, *words):
    monkeypatch.setattr(sys, "argv", [name, *words])
    torch.manual_seed(0)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


@pytest.mark.parametrize(
    ("name", "devices"), [("plain_loop.py", "1"), ("fabric_loop.py", "1"), ("fabric_loop.py", "2")]
)
def test_a_loop_that_is_stopped_goes_on_as_if_it_had_not_been(name, devices, monkeypatch, capsys):
    write("a.txt", PROSE[:8000])
    run_here(monkeypatch, name, "a.txt")
    unbroken = losses(capsys.readouterr().out)
    os.remove(name.replace("_loop.py", ".ckpt"))
    step, steps = torch.optim.Adam.step, iter(range(9))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(torch.optim.Adam, "step", lambda *args, **options: (next(steps), step(*args, **options))[1])
        run_here(monkeypatch, name, "a.txt")
    command = [sys.executable, "-u", ROOT / "examples" / name, "a.txt", devices]
    ended = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    # Any Fabric script on gloo can abort so as Python exits, after all its work.
    assert ended.returncode == 0 or "terminate called without an active exception" in ended.stderr, ended.stderr
    assert len(unbroken) in (14, 16) and losses(capsys.readouterr().out + ended.stdout) == pytest.approx(
        unbroken, abs=2e-4
    )


def test_fine_tuning_lowers_the_validation_loss(monkeypatch, capsys):
    def talk(i):
        return [{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": "Quite so, my friend."}]

    jsonl("chat.jsonl", ({"messages": talk(i)} for i in range(20)))
    run_here(monkeypatch, "finetune_chat.py", "chat.jsonl", "2", "112")
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", capsys.readouterr().out).groups())
    assert after < before - 0.5 and os.path.exists("finetuned/config.json")


def test_transformers_trainer_goes_on_from_its_checkpoint(monkeypatch, capsys):
    jsonl("qa.jsonl", ({"question": f"{i}?", "answer": "Quite so, my friend."} for i in range(200)))
    for steps in "12":
        run_here(monkeypatch, "transformers_trainer.py", "qa.jsonl", steps)
    first, second = re.findall(r"step (\d): validation loss (\S+)", capsys.readouterr().out)
    assert (first[0], second[0]) == ("1", "2") and float(second[1]) < float(first[1])


def test_dpo_lowers_the_validation_loss(monkeypatch, capsys):
    jsonl("pairs.jsonl", ({"prompt": f"{i}?", "chosen": "Quite so.", "rejected": "Go away."} for i in range(20)))
    run_here(monkeypatch, "dpo.py", "pairs.jsonl", "2", "96")
    assert float(re.search(r"validation loss: (\S+),", capsys.readouterr().out)[1]) < 0.65


def test_accuracy_counts_the_answers_that_are_right(monkeypatch, capsys):
    jsonl(
        "test.jsonl", ({"question": "Repeat this number: 7", "answer": f"So.\n#### {number}"} for number in (7, 5, 7))
    )
    run_here(monkeypatch, "gsm8k_accuracy.py", "test.jsonl", "3", "4")
    assert "2 of 3 are right" in capsys.readouterr().out
