"""QA's ids and masks, against the tokenizers library and its offsets."""

import random

import pytest

from lm_datamodule import QA
from tests.support import PROSE, jsonl, module, rows
from tests.vocabularies import ENDS, load


def pairs():
    rng, words = random.Random(0), [*PROSE[:9000].split(), "naïve", "ÉCOLE", "你好", "😀"]
    openings = ["The", "It", "42", "$5", "(a)", "été", "😀", " so", "\nSo"]
    return [
        (" ".join(rng.choices(words, k=5)) + rng.choice("?. "), " ".join([opening, *rng.choices(words, k=4)]))
        for opening in openings * 6
    ]


@pytest.mark.parametrize("ending", ["\nA: ", "\nA:", "\n", "\n\n", None])
@pytest.mark.parametrize("name", ENDS)
def test_ids_are_those_of_the_whole_text_and_loss_starts_at_the_answer(name, ending):
    if ending is None and name in ("t5", "bert"):
        ending = " = "  # they drop the default newline
    tokenizer, path = load(name), jsonl("a.jsonl", ({"question": q, "answer": a} for q, a in pairs()))
    source = QA(path, template=ending and "Q: {question}" + ending, end_token=ENDS[name])
    data = module(source, tokenizer=tokenizer, seq_len=128)
    batches = list(data.train_dataloader())
    bos = tokenizer.encode("a").ids[:1] if name in ("llama", "bert") else []
    for (question, answer), inputs, targets in zip(pairs(), rows(batches), rows(batches, "targets"), strict=True):
        prompt = f"Q: {question}{ending}" if ending else question + "\n"
        whole = tokenizer.encode(prompt + answer, add_special_tokens=False)
        ids = [*bos, *whole.ids, tokenizer.token_to_id(ENDS[name])]
        first = len(bos) + sum(stop <= len(prompt.removesuffix(" ")) for _, stop in whole.offsets)
        assert inputs[: len(ids) - 1] == ids[:-1]
        assert targets == [-100] * (first - 1) + ids[first:] + [-100] * (129 - len(ids)), (prompt, answer)
        if answer[0].isalpha():
            assert data.prompt(question) == ids[:first]


def test_a_prompt_stops_before_its_trailing_space():
    data = module(
        QA(jsonl("a.jsonl", [{"question": "q", "answer": "Yes"}]), template="{question} A: "), tokenizer="gpt2"
    )
    assert data.decode(data.prompt("Why?")) == "Why? A:"
    assert data.decode(next(iter(data.train_dataloader()))["targets"][0]) == " Yes<|endoftext|>"


def test_a_named_separator_stands_between_texts_that_are_encoded_apart():
    llama, path = load("llama"), jsonl("a.jsonl", [{"question": "What is ", "answer": "The object"}])
    data = module(QA(path, sep_token="<s>", end_token="</s>"), tokenizer=llama, seq_len=16)
    prompt, answer = [*llama.encode("What is ").ids, 0], llama.encode("The object", add_special_tokens=False).ids
    (batch,) = data.train_dataloader()
    assert data.prompt("What is ") == prompt == batch["input_ids"][0, : len(prompt)].tolist()
    assert [target for target in batch["targets"][0].tolist() if target != -100] == [*answer, 1]


def test_an_empty_answer_is_counted_though_a_trailing_space_has_loss():
    path = jsonl("a.jsonl", [{"question": "q", "answer": answer} for answer in ("", "a")])
    with pytest.warns(UserWarning, match="1 answers are empty"):
        module(QA(path, template="{question}: "), seq_len=8)
