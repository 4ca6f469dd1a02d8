import datasets
import pandas as pd
import pytest
import transformers

from lm_datamodule import QA, ConfigError, DataError, Mix, ResumeError, Tokenized
from tests.support import SMOL, byte_tokenizer, jsonl, module, rows

IDS = [5, 6, 7, 8, 9]
MASK = [0, 1, 0, 1, 1]
MASKED = [6, -100, 8, 9]


def targets(source, **options):
    return rows(module(source, **options).train_dataloader(), "targets")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({}, IDS[1:]),
        ({"labels": [5, *MASKED]}, MASKED),
        ({"completion_mask": list(map(float, MASK))}, MASKED),
        ({"assistant_masks": list(map(bool, MASK))}, MASKED),
        ({"completion_mask": [0, 1, 0, 1, 1], "assistant_masks": [1, 1, 1, 1, 0]}, [6, -100, 8, -100]),
        ({"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0], "labels": [0, 5, *MASKED, 0]}, MASKED),
    ],
)
def test_each_kind_of_mask_in_each_format(row, expected):
    table = pd.DataFrame([{"input_ids": IDS} | row])
    table.to_parquet("a.parquet")
    table.map(lambda cell: str(cell).lower()).to_csv("a.csv")
    ways = [{"path": path} for path in (jsonl("a.jsonl", table.to_dict("records")), "a.parquet", "a.csv")]
    for way in [*ways, {"dataset": datasets.Dataset.from_pandas(table)}]:
        assert targets(Tokenized(**way)) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": IDS, "labels": IDS[1:]}, '"labels" has 4 values, and "input_ids" has 5'),
        ({"input_ids": [1, 10]}, "id 10 is outside the vocabulary"),
        ({"input_ids": [1, -1]}, "id -1 is outside"),
        ({"input_ids": IDS, "labels": [*IDS[1:], -100]}, "label 1 is 6, and that token is 5.*not shifted"),
        ({"input_ids": IDS, "seq_lengths": [2, 2]}, '"seq_lengths" do not add up'),
        *(
            ({"input_ids": ids}, '"input_ids" is .* no list of whole numbers')
            for ids in ([1.5], [[1]], "text", [1, None], 3)
        ),
    ],
)
def test_a_bad_row_names_its_file_and_line(row, message):
    path = jsonl("a.jsonl", [{"input_ids": IDS}, row])
    with pytest.raises(DataError, match=f"a.jsonl, line 2: {message}"):
        module(Tokenized(path, vocab_size=10))
    assert targets(Tokenized(path, vocab_size=10, on_error="skip")) == [IDS[1:]]


def test_it_packs_mixes_resumes_and_traces_like_qa():
    path = jsonl("a.jsonl", [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6]}])
    data = module(Tokenized(path, pack=True, vocab_size=7))
    (batch,) = data.train_dataloader()
    assert sorted(batch["targets"][0].tolist()) == [2, 3, 5, 6] and batch["position_ids"].tolist() == [[0, 1, 0, 1]]
    assert sorted(place.line for place in data.trace(0)[0].places) == [1, 2] and data.vocab_size == 7
    mix = Mix({"ids": Tokenized(path), "qa": QA(jsonl("b.jsonl", [{"question": "q", "answer": "a"}]))})
    with pytest.raises(ConfigError, match="the one that wrote the ids"):
        module(mix)
    assert sorted(rows(module(mix, tokenizer=byte_tokenizer()).train_dataloader(), "source_ids")) == [0, 0, 1]
    jsonl(path, [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"input_ids": [4, 5, 6]}])
    with pytest.raises(ResumeError, match="the data changed"):
        module(Tokenized(path, pack=True, vocab_size=7)).load_state_dict(data.state_dict())


@pytest.mark.parametrize("packing", [False, True])
def test_rows_that_trl_prepared_give_the_targets_of_its_collator(packing):
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    talks = [[{"role": role, "content": f"{role} " * i} for role in ("user", "assistant") * 2] for i in range(1, 9)]
    config = SFTConfig(
        "out", use_cpu=True, bf16=False, report_to=[], assistant_only_loss=True, packing=packing, max_length=200
    )
    trainer = SFTTrainer(
        model, config, train_dataset=datasets.Dataset.from_dict({"messages": talks}), processing_class=tokenizer
    )
    theirs = [trainer.data_collator([row])["labels"][0, 1:].tolist() for row in trainer.train_dataset]
    ours = targets(Tokenized(dataset=trainer.train_dataset), seq_len=200)
    assert len(ours) == 8 and [i for row in ours for i in row if i >= 0] == [i for row in theirs for i in row if i >= 0]
    assert packing or [row[: len(own)] for row, own in zip(ours, theirs)] == theirs


def test_a_row_that_is_packed_already_is_taken_apart_or_refused():
    path = jsonl("a.jsonl", [{"input_ids": IDS, "position_ids": [0, 1, 0, 1, 2], "loss_mask": [1, 1, 1, 0, 1]}])
    assert targets(Tokenized(path), seq_len=2) == [[6, -100], [-100, 9]]
    with pytest.raises(DataError, match="seq_lengths"):
        module(Tokenized(jsonl("b.jsonl", [{"input_ids": IDS, "attention_mask": [1, 1, 2, 2, 2]}])))
