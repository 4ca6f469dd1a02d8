"""A state that a release saved must load in every later one, and be followed by the same batches.

`states/vN.json` is written once, by `python -m tests.loading.test_stored_state`, and never changed.
"""

import json
import os
import tempfile
from pathlib import Path

import pytest

from lm_datamodule import QA, Chars, Chat, LMDataModule, Mix, Shards, Text
from lm_datamodule.loading.state import VERSION
from tests.support import byte_tokenizer, jsonl, llmc, write

FOLDER = Path(__file__).parent / "states"
TEMPLATE = "{% for m in messages %}<sep>{{ m.content }}<end>{% endfor %}"


def modules():
    def row(i):
        messages = [{"role": "user", "content": f"{i}"}, {"role": "assistant", "content": "b" * (i % 4)}]
        return {"text": f"doc {i}", "question": f"{i}", "answer": "a" * (i % 7), "messages": messages}

    jsonl("rows.jsonl", map(row, range(150)))
    write("plain.txt", " ".join(map(str, range(200))))
    for i in (1, 2, 10, 11, 100):
        llmc(f"shards/part_{i}.bin", [(i + 7 * n) % 251 for n in range(3000 + i)])
    sources = {
        "text": Text("rows.jsonl"),
        "chars": Chars("plain.txt", alphabet="corpus"),
        "shards": Shards("shards", shuffle_shards=2),
        "qa": QA("rows.jsonl", pack=True),
        "chat": Chat("rows.jsonl", chat_template=TEMPLATE),
    }
    phases = [{"after_tokens": 1000, "weights": {"text": 0.2, "shards": 0.1, "qa": 0.7}}]
    sources["mix"] = Mix({name: sources[name] for name in ("text", "shards", "qa")}, phases=phases, epoch_rows=40)
    options = {"seq_len": 16, "batch_size": 2, "seed": 7, "val_fraction": 0.1, "tokenizer": byte_tokenizer()}
    return {name: LMDataModule(source, **options) for name, source in sources.items()}


def following(data):
    """Two batches from the rest of the epoch and two from the next, as inputs and targets."""
    batches = [batch for _ in range(2) for batch in list(data.train_dataloader())[:2]]
    return [[batch["input_ids"].tolist(), batch["targets"].tolist()] for batch in batches]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_saved_state_is_followed_by_the_same_batches(version):
    saved = json.loads((FOLDER / f"v{version}.json").read_text())
    made = modules()
    for name, case in saved.items():
        made[name].load_state_dict(case["state"])
        assert [row.input_ids for row in made[name].trace(0)] == case["step 0"]
        assert following(made[name]) == case["following"], name


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    cases = []
    for name, data in modules().items():
        first = next(iter(data.train_dataloader()))["input_ids"].tolist()
        list(data.train_dataloader())
        next(iter(data.train_dataloader()))
        case = {"state": data.state_dict(), "step 0": first, "following": following(data)}
        cases.append(f'"{name}": {json.dumps(case)}')
    with open(FOLDER / f"v{VERSION}.json", "x") as file:
        file.write("{\n" + ",\n".join(cases) + "\n}\n")
