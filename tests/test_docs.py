"""The manual's examples run, its option tables match the dataclasses, and its links lead somewhere."""

import ast
import dataclasses
import re
import shlex

import pytest
from huggingface_hub import HfFileSystem

from lm_datamodule import QA, Chars, Chat, LMDataModule, Mix, Pairs, Shards, Text, Tokenized
from lm_datamodule.cli.main import main
from lm_datamodule.options import Options
from tests.servers import Hub
from tests.support import PROSE, ROOT, jsonl, llmc, write
from tests.training import Recorder, fit, trainer

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
SHORT = ["trainer.max_steps=1", "trainer.limit_val_batches=1", "data.batch_size=1", "model.width=8", "model.heads=1"]


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def files():
    for block in blocks("yaml", "".join(PAGES.values())):
        write(block.partition("\n")[0].removeprefix("# "), block)
    write("corpus/a.txt", PROSE)
    write("held_out.txt", PROSE[:3000])
    llmc("shards/a.bin", range(30_000))
    jsonl("qa.jsonl", ({"question": f"What is {i} + 1?", "answer": str(i + 1)} for i in range(200)))
    talks = ([{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": "Yes."}] for i in range(200))
    jsonl("chat.jsonl", ({"messages": talk} for talk in talks))
    jsonl("pairs.jsonl", ({"prompt": f"{i}?", "chosen": "Yes.", "rejected": "No."} for i in range(200)))
    jsonl("ids.jsonl", ({"input_ids": [i, i + 1, i + 2]} for i in range(200)))
    fit(LMDataModule.from_config("mix.yaml"), save="last.ckpt", max_steps=2)


@pytest.fixture
def hub(files, monkeypatch):
    """A stand-in for the data set that the manual streams."""
    write("README.md", "---\nconfigs:\n- {config_name: sample-10BT, data_files: sample/*}\n---\n")
    for number in range(5):
        jsonl(f"sample/{number}.jsonl", [{"text": PROSE[50_000 * number :][:50_000]}])
    (server := Hub()).commit()
    monkeypatch.setattr(
        "lm_datamodule.base.remote._hub_filesystems", {"{}": HfFileSystem(endpoint=server.url, token=False)}
    )
    yield
    server.stop()


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if blocks("(?:python|console)", text)])
def test_the_examples_run(hub, page, monkeypatch):
    names = {"MyModel": lambda vocab_size: Recorder()}
    with monkeypatch.context() as patch:
        patch.setattr("lightning.pytorch.Trainer", lambda **options: trainer(**options | {"max_steps": 1}))
        for block in blocks("python", PAGES[page]):
            exec(block, names)
    for line in "".join(blocks("console", PAGES[page])).splitlines():
        prompt, program, *words = shlex.split(line)
        assert (prompt, program) == ("$", "lm-datamodule")
        main(words + SHORT * (words[0] == "train"))


def test_the_other_configs_are_valid(files, capsys):
    assert LMDataModule.from_config("remote.yaml").options.cache_bytes == 50 * 10**9
    main(["prepare", "--config", "app.yaml"])
    assert "steps per epoch" in capsys.readouterr().out


def test_the_tables_give_every_option_with_its_default():
    tables = re.findall(r"^\| Option \| Default .*?\n\n", "\n".join(PAGES.values()) + "\n", re.DOTALL | re.MULTILINE)
    rows = re.findall(r"^\| `(\w+)` \|(?: `(.*?)`)? \|", "".join(tables), re.MULTILINE)
    documented = {(name, ast.literal_eval(default) if default else dataclasses.MISSING) for name, default in rows}
    fields = [
        field
        for kind in (Options, Text, Chars, Shards, QA, Chat, Pairs, Tokenized, Mix)
        for field in dataclasses.fields(kind)
    ]
    assert documented == {(field.name, field.default) for field in fields if field.name != "backend"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
