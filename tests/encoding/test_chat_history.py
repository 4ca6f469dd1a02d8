"""`history="kept"`, and what users are told of chats that their template divides."""

import re

import pytest

from lm_datamodule import Chat, DataError
from lm_datamodule.encoding.chats.encoder import ChatEncoder
from lm_datamodule.encoding.chats.template import ChatTemplate
from tests.chat_templates import TOOLS, call, reply, result, source, tokenizer_for, user
from tests.encoding.test_chat_rows import chats, targets, text
from tests.support import jsonl, module, spelt, text_of

AGENT = [
    user("Rain?"),
    call("Oslo", reasoning_content="Look."),
    result("Drizzle."),
    call("Bern", 2),
    result("Hail.", 2),
    reply("Apple.", reasoning_content="Ponder."),
    user("Two?"),
    reply("Pear."),
    user("Three?"),
    reply("Plum.", reasoning_content="Muse."),
]
# Only the last message has its reasoning, and its number.
NUMBERED = (
    "{% for m in messages %}<sep>{{ m.role[0] }}{% if loop.last and m.role == 'assistant' %}{{ loop.index }}"
    "{{ m.reasoning_content }}{% endif %}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<sep>a{% endif %}"
)


def talk(turns, **more):
    return [message for i in range(turns) for message in (user(f"Q{i}"), reply(f"A{i}", **more))]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6"])
def test_kept_history_is_what_the_training_templates_of_trl_render(name):
    data = chats([{"messages": AGENT, "tools": TOOLS}], name, 4000, history="kept")
    theirs = tokenizer_for(name).apply_chat_template(
        AGENT, tools=TOOLS, chat_template=source(f"{name}_training"), tokenize=False
    )
    assert text(data) == theirs


def test_a_reply_keeps_its_own_stop_token():
    found = text(chats([{"messages": talk(2)}], "gptoss", history="kept"))
    assert "A0<|return|><|start|>user<|message|>Q1<|end|>" in found


def test_a_template_that_counts_turns_has_the_same_targets():
    chat = Chat(jsonl("a.jsonl", [{"messages": talk(4)}]), chat_template=NUMBERED, history="kept")
    assert text_of(chat, seq_len=99) == "~uQ0$~a2A0$~uQ1$~a4A1$~uQ2$~a6A2$~uQ3$~a8A3$"


def test_a_reply_with_no_loss_is_history_and_a_part_with_none_is_masked():
    messages = talk(3, reasoning="R")
    messages[3]["weight"] = 0
    messages[5]["content"] = [{"type": "text", "text": "x", "loss": False}, {"type": "text", "text": "y"}]
    chat = Chat(jsonl("a.jsonl", [{"messages": messages}]), chat_template=NUMBERED, history="kept")
    (batch,) = module(chat, seq_len=34).train_dataloader()
    assert spelt(batch["input_ids"][0]) == "~uQ0$~a2RA0$~uQ1$~aA1$~uQ2$~a6Rxy|"
    assert spelt(batch["targets"][0]) == "......2RA0$.................6R.y$."


def test_kept_history_renders_in_linear_time(monkeypatch):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args: sizes.append(len(args[1])) or render(*args))
    assert len(targets(chats([{"messages": talk(600)}], seq_len=60_000, history="kept"))) == 1
    assert sum(sizes) < 50 * 1200
    sizes.clear()
    with pytest.raises(DataError, match='line 1: .* 600 replies.* limit is 500. Set history="kept"'):
        chats([{"messages": talk(600)}])
    assert sum(sizes) < 20 * 1200
    with pytest.raises(DataError, match="limit is 2. .* raise max_replies"):
        chats([{"messages": talk(3)}], max_replies=2)
    assert len(targets(chats([{"messages": talk(3)}], max_replies=3))) == 3
    assert len(targets(chats([{"messages": talk(600)}], "qwen2_5", seq_len=60_000))) == 1


def test_a_warning_gives_the_cost_of_exact_history_on_a_warm_start_too(monkeypatch):
    rows = [{"messages": talk(6, reasoning="Let me think.")}, {"messages": talk(1)}]
    kept = chats(rows, history="kept").summary().splits[0].tokens
    for _ in ("cold", "warm"):
        with pytest.warns(UserWarning, match='share_prefixes=True with pack=True.* history="kept"') as caught:
            exact = chats(rows).summary().splits[0].tokens
        assert float(re.search(r"about (\S+) times", str(caught[0].message))[1]) == pytest.approx(exact / kept, rel=0.1)
        monkeypatch.setattr(ChatEncoder, "encode", None)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_small_cost_gets_no_warning_and_neither_do_shared_prefixes():
    chats([{"messages": talk(6)}], share_prefixes=True, pack=True)
    assert len(targets(chats([{"messages": talk(2, reasoning="Let me think.")}]))) == 2


def test_carry_names_kept_history_which_then_works():
    with pytest.raises(DataError, match='Set pack=True, or set history="kept"'):
        chats([{"messages": talk(2)}], carry=[])
    (batch,) = chats([{"messages": talk(2)}], carry=[], history="kept").train_dataloader()
    assert batch["num_examples"] == 1
