import os

import pytest

from lm_datamodule import QA, Chars, Chat, ConfigError, LMDataModule, Mix, ResumeError, Shards, Text
from tests.support import PROSE, SMOL, byte_tokenizer, counting, jsonl, megatron, module, write
from tests.training import fit, on_ranks


@pytest.fixture(autouse=True)
def files():
    talks = [[{"role": "user", "content": f"q{i}"}, {"role": "assistant", "content": f"a{i}"}] for i in range(150)]
    jsonl(
        "a.jsonl",
        ({"text": f"doc {i}", "question": f"q{i}", "answer": f"a{i}", "messages": talks[i]} for i in range(150)),
    )
    write("a.txt", PROSE[:3000])
    counting(3000, name="a.bin")


SOURCES = {
    "text": Text("a.jsonl"),
    "chars": Chars("a.txt", alphabet="bytes"),
    "shards": Shards("a.bin", shuffle_shards=1),
    "qa": QA("a.jsonl", pack=True),
    "chat": Chat("a.jsonl"),
}


def by_step(seen, inputs):
    steps = {}
    for (_, _, step, _), rows in zip(seen, inputs):
        steps.setdefault(step, []).extend(rows)
    return steps


@pytest.mark.parametrize("backend", [*SOURCES, "mix"])
def test_trace_gives_the_rows_of_a_real_run(backend):
    source = SOURCES.get(backend) or Mix({name: SOURCES[name] for name in ("text", "shards", "qa", "chat")})

    def data():
        return LMDataModule(source, seq_len=48, batch_size=2, tokenizer=SMOL, val_fraction=0.02)

    model = fit(live := data(), save="a.ckpt", max_epochs=3, limit_train_batches=5, accumulate_grad_batches=2)
    tracer = data()
    for step, rows in by_step(model.seen, model.inputs).items():
        assert [row.input_ids for row in tracer.trace(step, "a.ckpt")] == rows
        assert live.trace(step) == tracer.trace(step, "a.ckpt")
    assert [row.batch for row in live.trace(0)] == [0, 0, 1, 1]


def mix(weights, batch_size):
    sources = {name: SOURCES[name] for name in weights}
    return LMDataModule(
        Mix(sources, weights=weights, epoch_rows=20), seq_len=8, batch_size=batch_size, tokenizer="gpt2"
    )


def _leg(weights, batch_size, ckpt_path, save, steps):
    model = fit(mix(weights, batch_size), ckpt_path, save, max_steps=steps, limit_val_batches=0)
    return by_step(model.seen, model.inputs)


def test_trace_reaches_back_through_changes_of_ranks_and_weights():
    legs = [(2, {"text": 1, "shards": 1}, 2), (1, {"text": 3, "shards": 1}, 3), (3, {"text": 1, "shards": 4}, 1)]
    recorded = {}
    for number, (ranks, weights, size) in enumerate(legs):
        found = on_ranks(
            ranks, _leg, weights, size, f"{number - 1}.ckpt" if number else None, f"{number}.ckpt", 7 * number + 7
        )
        recorded |= {
            step: [(rank, row) for rank, steps in enumerate(found) for row in steps[step]] for step in found[0]
        }
    tracer = mix(legs[-1][1], 1)
    assert {step: [(row.rank, row.input_ids) for row in tracer.trace(step, "2.ckpt")] for step in range(21)} == recorded
    gone = [(row.source, row.row is None) for row in mix({"text": 1}, 1).trace(0, "2.ckpt")]
    assert sorted(gone) == [("shards", True)] * 2 + [("text", False)] * 2


def places(row):
    return [(os.path.basename(place.file), place.document, place.line, place.token) for place in row.places]


def test_a_row_names_its_files_documents_and_lines():
    write("b.csv", 'Title\ntext\n"a\nb"\n\ncd\n')
    write("c.txt", "e\n\n<|endoftext|>fghij")
    row = module(Text(["b.csv", "c.txt"]), seq_len=12).trace(0)[0]
    assert places(row) == [("b.csv", 1, 3, None), ("b.csv", 2, 6, None), ("c.txt", 1, 1, None), ("c.txt", 2, 3, None)]
    assert row.text == "a\nb<|endoftext|>cd<|endoftext|>e\n\n<|endoftext|>fg"
    row = module(QA("a.jsonl"), seq_len=8).trace(11)[0]
    assert places(row) == [("a.jsonl", 12, 12, None)]
    assert row.runs == [("masked", "q11\n"), ("loss", "a11<|endoftext|>"), ("padding", "1 padding")]


@pytest.mark.parametrize("part_bytes", [1 << 27, 40_000])
@pytest.mark.parametrize("source", [Text("long.txt"), Text("long.txt", pack=True), Chars("long.txt")])
def test_a_row_inside_plain_text_names_the_line_that_it_starts_on(source, part_bytes, monkeypatch):
    monkeypatch.setattr("lm_datamodule.reading.file_input.PART_BYTES", part_bytes)
    monkeypatch.setattr("lm_datamodule.encoding.line_ends._COUNTED_TOKENS", 5000)
    write("long.txt", "".join(f"line {number} is here\r\n" for number in range(1, 9000)))
    data = module(source, seq_len=40, batch_size=50, shuffle=True, tokenizer="gpt2")
    for row in data.trace(0):
        number = int(row.text.split("\n")[1].split()[1])  # of the first whole line
        assert row.places[0].line == number - 1


def test_a_row_of_shards_names_its_tokens():
    row = module(Shards([counting(6).path, counting(9, 6).path])).trace(1)[0]
    assert places(row) == [("ids_0_6.bin", None, None, 5), ("ids_6_9.bin", None, None, 1)] and row.text == "4 5 6 7 8 "
    row = module(Shards(megatron("m", [[[1, 2, 3]], [[4, 5, 6]], [[7, 8, 9]]]))).trace(1)[0]
    assert places(row) == [("m.bin", 2, None, 5), ("m.bin", 3, None, 7)]


def test_trace_refuses_what_it_cannot_know():
    fit(module(Text("a.jsonl")), save="a.ckpt", max_steps=2)
    with pytest.raises(ResumeError, match="seq_len was 4.*config of that run"):
        module(Text("a.jsonl"), seq_len=5).trace(0, "a.ckpt")
    with pytest.raises(ResumeError, match="no LMDataModule state"):
        module(Text("a.jsonl")).trace(0, {"state_dict": {}})
    with pytest.warns(UserWarning, match="afresh"):
        fit(restarted := module(Text("a.jsonl"), seq_len=5, on_change="restart"), "a.ckpt", max_steps=3)
    assert restarted.trace(2)[0].row == 0
    with pytest.raises(ConfigError, match="starts at step 2"):
        restarted.trace(1)


@pytest.mark.filterwarnings("ignore:.*do not fit")
def test_the_summary_counts_each_source_and_split():
    pairs = jsonl("b.jsonl", [{"question": "q" * q, "answer": "a" * a} for q, a in [(1, 1), (1, 20), (20, 1)]])
    sources = {"text": Text(write("b.txt", "x" * 40), val_path=write("c.txt", "yyy")), "qa": QA(pairs)}
    data = module(
        Mix(sources, weights={"text": 1, "qa": 1}, epoch_rows=12), seq_len=8, batch_size=2, tokenizer=byte_tokenizer()
    )
    assert [split.cells() for split in data.summary().splits] == [
        ["text", "train", "1", "1", "41", "5", "0", "0", "0.0%", "100.0%", "1.20"],
        ["text", "val", "1", "1", "4", "1", "0", "0", "62.5%", "37.5%", "-"],
        ["qa", "train", "1", "3", "50", "2", "1", "1", "31.2%", "56.2%", "3.00"],
    ]
    assert (data.summary().steps_per_epoch, data.summary(ranks=2).steps_per_epoch) == (6, 3)
