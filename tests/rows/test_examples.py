import random

import pytest

from lm_datamodule import QA, ConfigError, DataError
from tests.support import END, EOS, PAD, SEP, jsonl, module, plain, rows, spelt

TOKENS = {"sep_token": "<sep>", "end_token": "<end>", "pad_token": "<pad>"}


def pairs(*items, name="qa.jsonl"):
    return jsonl(name, ({"question": question, "answer": answer} for question, answer in items))


def shown(data):
    batches = list(data.train_dataloader())
    return [(spelt(x), spelt(y)) for x, y in zip(rows(batches), rows(batches, "targets"))]


def test_only_the_answer_and_the_end_token_are_targets():
    data = module(QA(pairs(("ab", "cd")), **TOKENS), seq_len=7)
    assert shown(data) == [("ab~cd__", "..cd$..")]
    (batch,) = data.train_dataloader()
    assert batch["padding_mask"].tolist() == [[False] * 5 + [True] * 2] and batch["num_targets"] == 3
    assert data.prompt("ab") == [97, 98, SEP] and data.pad_id == PAD


def test_the_defaults_are_a_newline_and_eos_and_the_end_is_a_target_though_it_pads():
    data = module(QA(pairs(("a", "b"))), seq_len=5)
    assert shown(data) == [("a\nb||", ".b|..")] and data.pad_id == EOS


def test_train_on_question_puts_loss_everywhere():
    assert shown(module(QA(pairs(("ab", "c")), train_on_question=True, **TOKENS), seq_len=5)) == [("ab~c_", "b~c$.")]


@pytest.mark.filterwarnings("error")
def test_an_exact_fit_keeps_every_target():
    assert shown(module(QA(pairs(("ab", "cd")), **TOKENS), seq_len=5)) == [("ab~cd", "..cd$")]


def test_the_overlong_policies():
    path = pairs(("a", "b"), ("ab", "cdefg"), ("abcd", "e"))
    with pytest.warns(UserWarning, match="train: 1 truncated, 1 dropped") as caught:
        assert shown(module(QA(path, **TOKENS), seq_len=5)) == [("a~b__", ".b$.."), ("ab~cd", "..cd$")]
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="train: 0 truncated, 2 dropped"):
        assert shown(module(QA(path, overlong="drop", **TOKENS), seq_len=5)) == [("a~b__", ".b$..")]
    with pytest.raises(DataError, match="qa.jsonl, line 2: this example has 9 tokens"):
        module(QA(path, overlong="error"), seq_len=5)


@pytest.mark.filterwarnings("ignore:.*do not fit")
@pytest.mark.parametrize("pack", [False, True])
def test_the_plan_does_not_depend_on_the_size_of_its_chunks(pack, monkeypatch):
    def batches(cache):
        source = QA(jsonl("a.jsonl", rows), pack=pack, overlong="cut")
        return plain(module(source, seq_len=16, cache_dir=cache).train_dataloader())

    rows = [{"question": "q" * (i % 19 + 1), "answer": "a" * (i % 7 + 1)} for i in range(200)]
    whole = batches("one")
    monkeypatch.setattr("lm_datamodule.rows.example_planner._AT_ONCE", 6)
    assert batches("many") == whole


def test_only_a_templates_own_text_may_spell_a_special_token():
    path = jsonl("a.jsonl", [{"ask": {"q": "<end>"}, "n": 7, "answer": "<sep>"}])
    data = module(QA(path, template="{{{n}%}}<sep>{ask.q}:", **TOKENS | {"sep_token": None}), seq_len=16)
    assert shown(data) == [("{7%}~<end>:<sep>", "..........<sep>$")]
    assert spelt(data.prompt({"ask": {"q": "x"}, "n": 1})) == "{1%}~x:"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sep_token": "[SEP]"}, "sep_token='\\[SEP\\]' is not one token"),
        ({"end_token": "\\n"}, "backslash"),
        ({"template": "{question"}, "template="),
        ({"template": "no field"}, "names no column"),
    ],
)
def test_bad_tokens_and_templates_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        module(QA(pairs(("a", "b")), **options))


def reference(question, answer, seq_len, whole):
    prompt = [*question.encode(), SEP]
    kept = list(answer.encode())[: max(0, seq_len - len(prompt))]
    if len(prompt) > seq_len or (answer and not kept):
        return None
    ids = [*prompt, *kept, END]
    return ids[:-1], [token if whole or t >= len(prompt) else -100 for t, token in enumerate(ids)][1:]


@pytest.mark.filterwarnings("ignore:.*(do not fit|are empty)")
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_rows_equal_a_slow_reference(seed, pack):
    rng = random.Random(seed)
    items = [tuple("".join(rng.choices("abé", k=rng.randint(low, 12))) for low in (1, 0)) for _ in range(900)]
    seq_len, whole = rng.randint(6, 70), seed % 2 == 0
    expected = [found for item in items if (found := reference(*item, seq_len, whole))]
    found = []
    for batch in module(
        QA(pairs(*items), pack=pack, train_on_question=whole, **TOKENS), seq_len=seq_len
    ).train_dataloader():
        inputs, targets, padding = batch["input_ids"][0], batch["targets"][0], batch["padding_mask"][0]
        documents = batch["document_ids"][0] if pack else padding.long()
        assert (inputs[padding] == PAD).all() and (targets[padding] == -100).all()
        assert batch["num_targets"] == (targets != -100).sum()
        assert documents.unique_consecutive().tolist() == list(range(documents.max() + 1))
        for number in documents.unique():
            here = documents == number
            assert not pack or batch["position_ids"][0][here].tolist() == list(range(here.sum()))
            found += [] if padding[here].all() else [(inputs[here].tolist(), targets[here].tolist())]
    assert (sorted(found) == sorted(expected) and found != expected) if pack else found == expected


def test_an_empty_answer_is_kept_as_typed_and_pointed_out():
    with pytest.warns(UserWarning, match="1 answers are empty"):
        assert shown(module(QA(pairs(("a", "")), **TOKENS))) == [("a~__", ".$..")]


def test_a_warning_names_the_file_that_it_is_about():
    with pytest.warns(UserWarning, match=r"^\S*val.jsonl: 1 answers are empty"):
        module(QA(pairs(("a", "b")), val_path=pairs(("c", ""), name="val.jsonl")))


def test_a_tokenizer_that_drops_newlines_needs_a_separator():
    with pytest.raises(ConfigError, match="Set sep_token"):
        module(QA(pairs(("a", "b"))), tokenizer="google-t5/t5-small")


def test_trim_padding_cuts_to_the_longest_row():
    path = pairs(("a", "b"), ("a", "b" * 7), ("a", "b"), ("a", "b"), ("a", "b" * 18), ("a", "b"))
    full, trimmed = (
        list(module(QA(path), seq_len=21, batch_size=2, trim_padding=t).train_dataloader()) for t in (False, True)
    )
    assert [batch["input_ids"].shape[1] for batch in trimmed] == [16, 8, 21]
    for long, short in zip(full, trimmed):
        assert short["num_targets"] == long["num_targets"] == (short["targets"] != -100).sum()
        for key in ("input_ids", "targets", "padding_mask"):
            assert short[key].is_contiguous() and short[key].equal(long[key][:, : short[key].shape[1]])
