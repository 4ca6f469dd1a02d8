"""Tokens that a user adds to a tokenizer, or that a template needs and the tokenizer lacks."""

import ast
import re

import pytest
import transformers

from lm_datamodule import QA, Chat, ConfigError, Pairs, Text
from tests.chat_templates import reply, user
from tests.support import SMOL, jsonl, module, rows, split_ids, write

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MESSAGES = [user("Hi"), reply("Hello")]


def a_few_spell(token):
    texts = [f"Row {i} {token * (i < 8)}" for i in range(100)]
    records = ({"text": t, "question": "q", "answer": t, "messages": [user("q"), reply(t)]} for t in texts)
    return jsonl("a.jsonl", records)


def targets(source, tokenizer):
    data = module(source, tokenizer=tokenizer, seq_len=32)
    return [data.decode([i for i in row if i != -100]) for row in rows(data.train_dataloader(), "targets")]


@pytest.mark.filterwarnings("error:.*spell")
@pytest.mark.parametrize("kind", [Text, QA, Chat])
def test_an_added_special_token_that_a_few_rows_spell_gets_a_warning_whose_advice_works(kind):
    tokenizer, path = transformers.AutoTokenizer.from_pretrained(SMOL), a_few_spell("<lookup>")
    tokenizer.add_tokens(["<lookup>"], special_tokens=True)

    def count(**options):
        return split_ids(kind(path, **options), tokenizer=tokenizer, seq_len=64).count(len(tokenizer) - 1)

    with pytest.warns(UserWarning, match=r'8 of 100 documents spell .*<lookup> in .*a.jsonl.*="all".*=\[\]'):
        assert count() == 0
    assert (count(allowed_special="all"), count(allowed_special=[])) == (8, 0)


@pytest.mark.filterwarnings("error:.*spell")
def test_an_ordinary_added_token_is_the_token():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<lookup>"])
    assert split_ids(Chat(a_few_spell("<lookup>")), tokenizer=tokenizer, seq_len=64).count(len(tokenizer) - 1) == 8


@pytest.mark.parametrize("kind", [Chat, Pairs])
def test_a_template_whose_tokens_the_tokenizer_lacks_is_refused_with_advice_that_works(kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    record = {"messages": MESSAGES} if kind is Chat else {"prompt": "Hi", "chosen": "Hello", "rejected": "No"}
    path = jsonl("a.jsonl", [record])
    with pytest.raises(ConfigError, match=r"^The chat template ends a reply with <\|im_end\|>, which is not") as caught:
        targets(kind(path, chat_template=CHATML, on_error="skip"), tokenizer)
    with_eos = CHATML.replace("<|im_end|>", "{{ eos_token }}")
    assert targets(kind(path, chat_template=with_eos), tokenizer)[0] == "Hello<|endoftext|>"
    advised = ast.literal_eval(re.search(r"add_tokens\((\[.*\]), special_tokens=True\)", str(caught.value))[1])
    assert advised == ["<|im_end|>", "<|im_start|>"]
    tokenizer.add_tokens(advised, special_tokens=True)
    assert targets(kind(path, chat_template=CHATML), tokenizer)[0] == "Hello<|im_end|>"


def test_a_template_with_no_stop_is_refused_before_any_row():
    with pytest.raises(ConfigError, match="^The chat template puts no special token right after"):
        module(Chat(write("a.jsonl", '{"messages": 1}\n'), chat_template="{{ messages | join(' ', 'content') }}"))


def test_a_processor_is_refused_with_advice_that_works():
    class Processor(transformers.ProcessorMixin):
        def __init__(self, tokenizer, chat_template=None):
            super().__init__(tokenizer, chat_template=chat_template)

    processor = Processor(transformers.AutoTokenizer.from_pretrained(SMOL), CHATML)
    path = jsonl("a.jsonl", [{"messages": MESSAGES}])
    with pytest.raises(ConfigError, match="tokenizer=processor.tokenizer.* chat_template=processor.chat_template"):
        targets(Chat(path), processor)
    assert targets(Chat(path, chat_template=processor.chat_template), processor.tokenizer) == ["Hello<|im_end|>"]
