"""A state that a release saved must load in every later one, and be followed by the same batches.

`states/vN.json` is written by `python -m tests.resume.test_stored_state`, and never changed once it is released.
`states/v1-qa.json` was written by release 0.1.0 too, with the modules of `merging()`.
"""

import json
import os
import tempfile
import warnings
from pathlib import Path

import pytest
import tiktoken

from lm_datamodule import QA, Chars, Chat, LMDataModule, Mix, ResumeError, Shards, Text
from lm_datamodule.resume.state import VERSION
from tests.support import SEP, byte_tokenizer, jsonl, llmc, rows, write

FOLDER = Path(__file__).parent / "states"
TEMPLATE = "{% for m in messages %}<sep>{{ m.content }}<end>{% endfor %}"

pytestmark = pytest.mark.filterwarnings("ignore:.*(answers are empty|do not fit)")


@pytest.fixture(autouse=True)
def files():
    write_files()


def write_files():
    def row(i):
        messages = [{"role": "user", "content": f"{i}"}, {"role": "assistant", "content": "b" * (i % 4)}]
        return {"text": f"doc {i}", "question": f"{i}", "answer": "a" * (i % 7), "messages": messages}

    jsonl("rows.jsonl", map(row, range(150)))
    for i in range(9):
        jsonl(f"parts/{i}.jsonl", ({"text": f"part {i}, {n}"} for n in range(90)))
    write("plain.txt", " ".join(map(str, range(200))))
    for i in (1, 2, 10, 11, 100):
        llmc(f"shards/part_{i}.bin", [(i + 7 * n) % 251 for n in range(3000 + i)])


def modules():
    sources = {
        "text": Text("rows.jsonl"),
        "chars": Chars("plain.txt", alphabet="corpus"),
        "shards": Shards("shards", shuffle_shards=2),
        "qa": QA("rows.jsonl", pack=True),
        "chat": Chat("rows.jsonl", chat_template=TEMPLATE),
    }
    phases = [{"after_tokens": 1000, "weights": {"text": 0.2, "shards": 0.1, "qa": 0.7}}]
    sources["mix"] = Mix({name: sources[name] for name in ("text", "shards", "qa")}, phases=phases, epoch_rows=40)
    sources["packed"] = Text("rows.jsonl", pack=True)
    sources["stream"] = Text("parts", stream=True, shuffle_shards=2)
    options = {"seq_len": 16, "batch_size": 2, "seed": 7, "val_fraction": 0.1, "tokenizer": byte_tokenizer()}
    opening = "{{ 's' * (16 + 4 * (messages[0].content | length)) }}"
    trees = Chat("rows.jsonl", chat_template=opening + TEMPLATE, pack=True, share_prefixes=True)
    capped = Mix({name: sources[name] for name in ("text", "shards")}, temperature=3, max_passes={"text": 1.5})
    plan = {"phases": [{"after_tokens": 900, "seq_len": 4}], "skip": [{"step": 5, "steps": 3}]}
    # The Mix reads one file as Text and as QA, so each trains on the tenth that the other holds out.
    made = {name: LMDataModule(source, **options, allow_overlap=name == "mix") for name, source in sources.items()}
    return made | {
        "plan": LMDataModule(capped, **options, **plan),
        "trees": LMDataModule(trees, **options | {"seq_len": 48}),
    }


def merging(**changed):
    """The tokenizer joins a space to the "a" after it, which version 1 did not between a prompt and its answer."""
    ranks = {bytes([i]): i for i in range(256)} | {b" a": 256}
    specials = {"<|endoftext|>": 257, "<sep>": 258}
    tokenizer = tiktoken.Encoding("t", pat_str=r" ?\w+|[\s\S]", mergeable_ranks=ranks, special_tokens=specials)
    packed = QA("rows.jsonl", template="{question}: ", pack=True)
    phases = [{"after_tokens": 16 * 30, "weights": {"text": 1, "qa": 0}}]
    sources = {
        "padded": QA("rows.jsonl", template="{question}: "),
        "separator": QA("rows.jsonl", template="{question}: ", sep_token="<sep>", pack=True),
        "packed": packed,
        "mix": Mix({"text": Text("rows.jsonl"), "qa": packed}, weights={"text": 1, "qa": 1}, phases=phases),
    }
    options = {"seq_len": 16, "batch_size": 2, "seed": 7, "val_fraction": 0.1, "tokenizer": tokenizer} | changed
    return {name: LMDataModule(source, **options, allow_overlap=name == "mix") for name, source in sources.items()}


def following(data):
    """Two batches from the rest of the epoch and two from the next, as inputs and targets."""
    batches = [batch for _ in range(2) for batch in list(data.train_dataloader())[:2]]
    return [[batch["input_ids"].tolist(), batch["targets"].tolist()] for batch in batches]


@pytest.mark.filterwarnings("error:.*new pass")
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_saved_state_is_followed_by_the_same_batches(version):
    saved = json.loads((FOLDER / f"v{version}.json").read_text())
    made, again = modules(), modules()
    for name, case in saved.items():
        made[name].load_state_dict(case["state"])
        made[name].setup("fit")
        again[name].load_state_dict(made[name].state_dict())
        assert [row.input_ids for row in made[name].trace(0)] == case["step 0"]
        expected = case["following"]
        if (version, name) == (1, "chat"):  # with no generation prompt, the model has to write the <sep> of its turn
            expected = [[inputs, list(map(with_loss_on_the_opening, inputs, targets))] for inputs, targets in expected]
        assert following(made[name]) == following(again[name]) == expected, name


def with_loss_on_the_opening(inputs, targets):
    return [SEP if following == SEP else target for following, target in zip([*inputs[1:], None], targets)]


def resumed(name, **changed):
    """The module, set up at a version 1 state 10 batches into its run, and the 8 rows that followed in that release."""
    case, data = json.loads((FOLDER / "v1-qa.json").read_text())[name], merging(**changed)[name]
    data.load_state_dict(case["state"])
    data.setup("fit")
    return data, case["following"]


@pytest.mark.filterwarnings("error:.*new pass")
def test_corrected_examples_go_on_in_the_same_order():
    data, before = resumed("padded")
    now = rows(data.train_dataloader())[:8]
    assert now != before
    assert [data.decode(row).partition("<")[0] for row in now] == [data.decode(row).partition("<")[0] for row in before]
    data, before = resumed("separator")
    assert rows(data.train_dataloader())[:8] == before


def test_a_source_that_now_packs_otherwise_starts_a_new_pass():
    with pytest.warns(UserWarning, match="as one text. So 1,.* tokens in .* rows became .*a new pass starts") as caught:
        data, _ = resumed("packed")
    assert sum("new pass" in str(warning.message) for warning in caught) == 1
    assert data.state_dict()["cursor"]["step"] == 10
    assert rows(data.train_dataloader()) == rows(merging()["packed"].train_dataloader())


def test_in_a_mix_it_does_so_alone_and_once():
    with pytest.warns(UserWarning, match='in source "qa", .*a new pass starts'):
        data, _ = resumed("mix")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*new pass")
        (again := merging()["mix"]).load_state_dict(data.state_dict())
        found = list(again.train_dataloader())[:8]
    fresh = list(merging()["mix"].train_dataloader())

    def own(batches, source):
        return [row for row, of in zip(rows(batches), rows(batches, "source_ids")) if of == source]

    assert own(found, 0) == own(fresh, 0)[10:21] and own(found, 1) == own(fresh, 1)[:5]  # the phase ends "qa" on time


def test_the_migration_is_only_for_unchanged_files_and_options():
    with pytest.raises(ResumeError, match="seed was 7"):
        resumed("packed", seed=8)
    jsonl("rows.jsonl", ({"question": f"{i}", "answer": "a"} for i in range(150)))
    with pytest.raises(ResumeError, match="the data changed"):
        resumed("packed")


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    write_files()
    cases = []
    for name, data in modules().items():
        first = next(iter(data.train_dataloader()))["input_ids"].tolist()
        list(data.train_dataloader())
        next(iter(data.train_dataloader()))
        case = {"state": data.state_dict(), "step 0": first, "following": following(data)}
        cases.append(f'"{name}": {json.dumps(case)}')
    with open(FOLDER / f"v{VERSION}.json", "x") as file:
        file.write("{\n" + ",\n".join(cases) + "\n}\n")
