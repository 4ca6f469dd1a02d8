import html.parser
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from lm_datamodule import LMDataModule, Text
from lm_datamodule.cli.main import main
from tests.support import PROSE, ROOT, counting, jsonl, llmc, write
from tests.training import fit

TINY = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu", "model.width=16", "model.layers=1"]
HOSTILE = "</pre><script>alert(1)</script>\x1b[2J\u202e &amp;"


@pytest.fixture
def run(capsys):
    def run(*words):
        main(words)
        return capsys.readouterr().out

    return run


@pytest.fixture(autouse=True)
def files():
    write("a.txt", PROSE[:30_000])
    jsonl("qa.jsonl", ({"question": f"{i} plus one", "answer": f"It is {i + 1}"} for i in range(300)))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data=text", "data.source.path=a.txt", "data.seq_len=8"],
        ["data=qa", "data.source.path=qa.jsonl", "data.seq_len=16", "data.source.pack=true", "data.batch_size=4"],
        ["data=shards", "data.source.path=a.bin", "data.source.vocab_size=9", "data.seq_len=8"],
    ],
)
def test_train_lowers_the_validation_loss_and_prints_a_sample(run, overrides):
    llmc("a.bin", list(range(9)) * 200)
    printed = run("train", *overrides, "trainer.max_steps=30", "model.learning_rate=0.02", *TINY)
    after, before = map(float, re.search(r"validation loss: (\S+) \(before training: (\S+)\)", printed).groups())
    assert after < before - 0.5 and len(printed.partition("sample:\n")[2]) > 10


def test_train_prints_bits_per_byte_and_each_source_of_a_mix(run):
    write("b.txt", "ab" * 3000)
    sources = (
        "{prose: {backend: chars, path: a.txt, alphabet: bytes}, ab: {backend: chars, path: b.txt, alphabet: bytes}}"
    )
    printed = run(
        "train", "data=mix", f"data.source.sources={sources}", "data.seq_len=8", "trainer.max_steps=40", *TINY
    )
    found = {label: float(value) for label, value in re.findall(r"^([\w ]+): (\S+) \(before", printed, re.MULTILINE)}
    assert found["bits per byte"] == pytest.approx(found["validation loss"] / 0.6931, abs=0.002)
    assert found["validation loss of ab"] < found["validation loss"] < found["validation loss of prose"]


def test_train_resumes_from_its_checkpoint_and_trace_reads_it(run):
    words = ["trainer.enable_checkpointing=true", *TINY]
    run("train", "trainer.max_steps=3", *words)
    run("train", "trainer.max_steps=5", "ckpt_path='checkpoints/epoch=0-step=3.ckpt'", "data.batch_size=2", *words)
    traced = [run("trace", "--step", step, "--checkpoint", "checkpoints/epoch=0-step=5.ckpt") for step in "24"]
    assert traced[0].startswith("step 2: 32 rows") and traced[1].startswith("step 4: 2 rows")


def test_trace_prints_the_rows_of_a_step(run):
    model = fit(data := LMDataModule(Text("a.txt"), seq_len=8, batch_size=1), save="a.ckpt", max_steps=3)
    write("a.yaml", "source: {backend: text, path: a.txt}\nseq_len: 8\nbatch_size: 1\n")
    printed = run("trace", "--config", "a.yaml", "--step", "2", "--checkpoint", "a.ckpt")
    assert "a.txt, line 1" in printed and data.decode(model.inputs[2][0][1:]) in printed
    assert printed == run("trace", "--config", "a.yaml", "--step", "2")


@pytest.mark.parametrize(
    "config",
    [
        "source: {backend: chars, path: a.txt, alphabet: bytes}\nseq_len: 8\n",
        "\ufeffdata:\r\n  source: {backend: chars, path: a.txt, alphabet: bytes}\r\n  seq_len: ${n}\r\nn: 8\r\n",
        "defaults: [{data: chars}, _self_]\ndata:\n  source: {path: a.txt, alphabet: bytes}\n  seq_len: 8\n",
    ],
)
def test_prepare_takes_a_config_file_and_overrides(run, config, encoded):
    printed = run("prepare", "data.batch_size=3", "--config", write("my.yaml", config), "data.val_fraction=0")
    assert f"{(len(PROSE[:30_000].encode()) - 1) // 8 // 3:,} steps per epoch of 3 x 8" in printed
    run("prepare", "--config", "my.yaml")
    assert encoded == ["a.txt"]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_inspect_keeps_corpus_text_as_text(run):
    jsonl("<b>.jsonl", [{"question": HOSTILE, "answer": "yes"}] * 9)
    config = "source:\n  backend: mix\n  sources:\n    <i>: {backend: qa, path: <b>.jsonl, pack: true}\n"
    write("a.yaml", config + "    web: {backend: text, path: a.txt}\nseq_len: 64\nval_fraction: 0\n")
    printed = run("inspect", "--config", "a.yaml", "--html", "a.html", "--color", "always")
    spelt_out = r"</pre><script>alert(1)</script>\x1b[2J\u202e &amp;"
    assert f"\x1b[90m{spelt_out}\n\x1b[0m\x1b[32myes<|endoftext|>\x1b[0m\x1b[1;35m ┃ " in printed
    assert "\x1b" not in run("inspect", "--config", "a.yaml") and "\x1b[2J" not in printed
    page = Page(Path("a.html").read_text("utf-8"))
    assert not {"script", "b", "i"} & set(page.tags) and page.tags.count("svg") == 3 and spelt_out in page.text


def test_export_and_cache(run):
    words = ["export", "data=text", "data.source.path=a.txt", "--out", "out", "--shard-tokens", "5000"]
    assert [Path(path).name for path in run(*words).split()][:3] == [
        "data.yaml",
        "train_000000.bin",
        "train_000001.bin",
    ]
    assert "train_000000.txt" in run(*words, "--format", "lines", "--overwrite")
    (line,) = [line for line in run("cache").splitlines() if "a.txt" in line]
    assert re.match(r"[0-9a-f]{12} +0\.0\d MB  text ", line)
    assert "Removed 1 entries" in run("cache", "--remove", line[:6]) and "a.txt" not in run("cache")
    run("cache", "--clear")
    assert run("cache").startswith("0 entries")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train data=txt", 'Did you mean "text"'),
        ("train data=chars", "data.source.path needs a value"),
        ("train data=qa", "needs either path"),
        ("train data.seqlen=4", 'Did you mean "seq_len"'),
        ("train seq_len=4", "Write data.seq_len"),
        ("train traner.max_steps=4", 'Did you mean "trainer"'),
        ("train trainer.max_step=4", 'Did you mean "max_steps"'),
        ("train trainer.accelerator=abacus", "abacus"),
        ("train model.heads=7", "multiple of"),
        ("train ckpt_path=none.ckpt", "none.ckpt cannot be loaded"),
        ("train ckpt_path=a.txt", "a.txt"),
        ("train data=shards data.source.path=ids_0_50.bin", "Set vocab_size"),
        ("prepare data=text data.source.path=qa.jsonl", 'qa.jsonl, line 1: there is no column "text"'),
        ("train trainer.logger=tensorboard", "true or false"),
        ("prepare data.cache_dir=5", "cache_dir must be"),
        ("prepare --config beside.yaml", "seq_len stands beside data"),
        ("prepare a.txt", "key=value"),
        ("prepare --config none.yaml", "cannot be read"),
        ("trace --step 0 --checkpoint a.txt", "cannot be loaded"),
        ("inspect --html nowhere/a.html", "cannot be written"),
        ("cache --remove zz", "0 entries"),
    ],
)
def test_a_mistake_is_one_message(words, message, capsys):
    counting(50)
    write("beside.yaml", "data: {source: {backend: text, path: a.txt}}\nseq_len: 8\n")
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert message in line


def imports_of(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lm_datamodule", *words], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Encoding" not in done.stderr  # no progress bar off a terminal
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_only_training_waits_for_torch():
    printed, modules = imports_of("train", "--help")
    assert "data.source.KEY=VALUE" in printed and not {"torch", "numpy"} & modules
    assert "numpy" in (modules := imports_of("inspect")[1]) and "torch" not in modules


@pytest.mark.parametrize(("rank", "is_shown"), [("0", True), ("1", False)])
def test_a_terminal_gets_a_progress_bar_from_rank_0(rank, is_shown):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(
        [sys.executable, "-m", "lm_datamodule", "prepare"], stderr=theirs, env=os.environ | {"RANK": rank}, check=True
    )
    os.write(theirs, b"end")
    assert (b"Encoding" in os.read(ours, 9999)) is is_shown


def test_the_wheel_holds_all_that_train_needs():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", "site", "./source"], check=True)
    wanted = {path.relative_to(ROOT) for path in ROOT.glob("lm_datamodule/**/*.py*") if path.suffix == ".py"}
    assert wanted | {Path("lm_datamodule/py.typed")} <= {path.relative_to("site") for path in Path("site").rglob("*")}
    assert len(list(Path("site/lm_datamodule_conf").rglob("*.yaml"))) == len(list(ROOT.glob("conf/**/*.yaml")))
    command = [sys.executable, "site/bin/lm-datamodule", "train", "trainer.max_steps=2", *TINY]
    assert b"sample:" in subprocess.check_output(command, env=os.environ | {"PYTHONPATH": "site"})


def test_train_goes_to_the_end_of_a_budget_and_still_gives_a_sample(capsys):
    small = ["data.seq_len=16", "data.batch_size=4", "model.width=8", "model.layers=1", "model.heads=1"]
    main(["train", "data.max_tokens=640", "data.val_fraction=0", *small])
    assert "sample:" in capsys.readouterr().out


def test_a_transform_is_imported_from_the_current_folder():
    write("my_steps.py", "def halved(record):\n    return record if len(record['question']) % 2 else None\n")
    source = ["data=qa", "data.source.path=qa.jsonl", "data.source.transform=my_steps.halved", "data.seq_len=16"]
    command = [str(Path(sys.executable).with_name("lm-datamodule")), "prepare", *source]
    assert "210 rows dropped by transform" in subprocess.run(command, capture_output=True, text=True).stdout
