import pytest
import transformers

from lm_datamodule import QA, ConfigError, DataError, ResumeError, Text
from lm_datamodule.reading import file_input
from lm_datamodule.reports.terminal import row_text
from tests import vocabularies
from tests.support import PROSE, SMOL, jsonl, module, split_ids, text_of, write


def rows(spelling, plain=0):
    texts = ["a<sep>b<end>"] * spelling + ["c"] * plain
    return jsonl("a.jsonl", ({"text": text, "question": "q", "answer": text} for text in texts))


@pytest.mark.parametrize("kind", [Text, QA])
def test_many_spellings_need_a_decision(kind):
    with pytest.raises(DataError, match=r'10 of 100 documents spell .*<sep> in .*a.jsonl.*="all".*=\[\]'):
        module(kind(rows(10, 90)), seq_len=20)
    for allowed, expected in (("all", "a~b$|"), (["<sep>"], "a~b<end>|"), ([], "a<sep>b<end>|")):
        assert expected in text_of(kind("a.jsonl", allowed_special=allowed), seq_len=20)
    for counts in ((9, 0), (10, 91)):
        assert f"{counts[0]} documents with a special token's" in str(module(kind(rows(*counts)), seq_len=20).summary())


def test_an_empty_list_is_the_default_but_for_that_error(encoded):
    state = module(Text(rows(3))).state_dict()
    assert module(Text("a.jsonl", allowed_special=[])).state_dict() == state and len(encoded) == 1
    with pytest.raises(ResumeError, match="allowed_special was None"):
        module(Text("a.jsonl", allowed_special="all")).load_state_dict(state)
    with pytest.raises(ConfigError, match='Did you mean "<sep>"'):
        module(Text("a.jsonl", allowed_special=["<sepp>"]))


def test_inspect_tells_a_spelling_from_the_token():
    (row,) = module(Text(rows(2), allowed_special=["<end>"]), seq_len=9).trace(0)
    assert row_text(row.runs, colour=False) == "⟦a⟧<sep>[as text]b<end><|endoftext|>a"
    assert row.text == "a<sep>b<end><|endoftext|>a"


def test_a_template_of_text_may_spell_what_its_fields_may_not():
    assert text_of(Text(rows(1), template="<sep>{text}")) == "~a<sep>b<end>|"


def test_the_marker_of_plain_text_is_not_counted():
    assert "spelling" not in str(module(Text(write("a.txt", "a<|endoftext|>" * 20))).summary())


def test_a_long_rendered_text_gets_the_ids_of_transformers_with_added_tokens_too(monkeypatch):
    monkeypatch.setattr(file_input, "PART_BYTES", 700_000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"additional_special_tokens": ["[my tool]"]})
    whole = "".join(f"<|im_start|>{word}[my tool]" for word in PROSE.split()[:60_000])
    expected = [*tokenizer.encode(whole), tokenizer.eos_token_id]
    for path in (write("a.txt", whole), jsonl("a.jsonl", [{"text": whole}])):
        assert split_ids(Text(path, allowed_special="all"), tokenizer=tokenizer) == expected


def test_rendered_text_gets_no_second_bos():
    llama = vocabularies.load("llama")
    source = Text(jsonl("a.jsonl", [{"text": "<s>the"}, {"text": "the"}]), allowed_special="all")
    assert split_ids(source, tokenizer=llama, eos_token="</s>", seq_len=1) == [*llama.encode("the").ids, 1] * 2
