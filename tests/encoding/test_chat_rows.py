"""The forms that rows of chats come in, and what a chat may not do."""

import json
import multiprocessing

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import transformers

from lm_datamodule import Chat, ConfigError, DataError, ResumeError
from lm_datamodule.base import forked
from lm_datamodule.cli.main import main
from lm_datamodule.encoding.chats.template import ChatTemplate
from tests.chat_templates import TOOLS, call, reply, result, tokenizer_for, user
from tests.support import jsonl, module, split_ids, write

SYSTEM = {"role": "system", "content": "S"}
FUNCTION = {"name": "weather", "arguments": {"city": "Oslo"}}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "function_call", "value": json.dumps(FUNCTION)}]


def chats(rows, template="qwen3", seq_len=2000, **options):
    return module(Chat(jsonl("a.jsonl", rows), **options), tokenizer=tokenizer_for(template), seq_len=seq_len)


def targets(data):
    """The text that has loss, in each row."""
    return [data.decode(batch["targets"][0]) for batch in data.train_dataloader()]


def text(data):
    (member,) = data.feed.data.members.values()
    return data.decode(member.train.tokens.read(0, member.train.tokens.size).tolist())


def parts(*listed):
    return [{"type": kind, "value": value} for kind, value in listed]


PLAIN = {"messages": [SYSTEM, user("Q\nI"), reply("A")]}
REASONED = {"messages": [user("Q"), reply("A", reasoning_content="R")]}
CALLED = {"messages": [user("Q"), call("Oslo"), result("Fog."), reply("A")], "tools": TOOLS}
FORMS = [
    (PLAIN, {"conversations": json.dumps([user("Q\nI"), reply("A")]), "system": "S", "tools": "[]"}),
    (
        PLAIN,
        {
            "messages": [user([{"type": "text", "text": "Q\n"}, {"type": "text", "text": "I"}]), reply("A")],
            "system_prompt": "S",
        },
    ),
    (PLAIN, PLAIN | {"system": "S", "prompt": "unused", "tools": [], "label": True, "chosen": "a", "rejected": "b"}),
    (PLAIN, {"prompt": "Q\nI", "completion": "A", "system": "S"}),
    (PLAIN, {"prompt": [SYSTEM, user("Q\nI")], "completion": [reply("A")]}),
    (PLAIN, {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": []}),
    (PLAIN, {"instruction": "Q\nI", "input": None, "output": "A", "system": "S"}),
    (REASONED, {"messages": [user("Q"), reply("A", reasoning="R")]}),
    (REASONED, {"messages": [user("Q"), reply("A", thinking="R")]}),
    (REASONED, {"messages": [user("Q"), reply("<think>\nR\n</think>\n\nA")]}),
    (REASONED, {"messages": [user(parts(("text", "Q"))), reply(parts(("reasoning", "R"), ("text", "A")))]}),
    (
        CALLED,
        {
            "conversations": [*SHAREGPT, {"from": "observation", "value": "Fog."}, {"from": "gpt", "value": "A"}],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ),
    (
        CALLED,
        CALLED
        | {
            "messages": [
                user("Q"),
                reply(None, tool_calls=[{"function": FUNCTION | {"arguments": '{"city":"Oslo"}'}}]),
                result("Fog."),
                reply("A"),
            ]
        },
    ),
    (CALLED, CALLED | {"messages": [user("Q"), reply("", tool_calls=[FUNCTION]), result("Fog."), reply("A")]}),
    (
        CALLED,
        CALLED
        | {
            "messages": [
                user(parts(("text", "Q"))),
                reply(parts(("tool_call", json.dumps(FUNCTION)))),
                result(parts(("text", "Fog."))),
                reply(parts(("text", "A"))),
            ]
        },
    ),
]


@pytest.mark.parametrize("template", ["qwen3_instruct_2507", "qwen3", "gptoss"])
@pytest.mark.parametrize(("usual", "other"), FORMS)
def test_every_form_of_a_row_gives_the_same_examples(usual, other, template):
    if usual is REASONED and template == "qwen3_instruct_2507":
        template = "glm4_7"
    expected = chats([usual], template)
    expected = text(expected), targets(expected)
    found = chats([other], template)
    assert (text(found), targets(found)) == expected


def test_arrow_adds_no_nulls_to_schemas_or_arguments():
    other = {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
    }
    added = reply("", tool_calls=[{"id": "1", "type": "function", "function": {"name": "add", "arguments": {"n": 1}}}])
    rows = [CALLED, {"messages": [user("Q"), added], "tools": [{"type": "function", "function": other}]}]
    arrow_sorts_keys = pa.array([{"b": 0, "a": 0}]).type[0].name == "a"  # as older releases do
    rows = json.loads(json.dumps(rows, sort_keys=arrow_sorts_keys))
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    options = {"tokenizer": tokenizer_for("qwen2_5"), "seq_len": 2000}
    expected = split_ids(Chat(jsonl("a.jsonl", rows)), **options)
    assert split_ids(Chat("a.parquet"), **options) == expected
    for table in (
        datasets.Dataset(pa.Table.from_pylist(rows)),
        datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
    ):
        assert split_ids(Chat(dataset=table), **options) == expected


@pytest.mark.parametrize(
    "flag",
    [
        *({key: 0} for key in ("weight", "loss_weight", "loss_mask")),
        *({key: False} for key in ("loss", "train", "training", "trainable")),
        {"masked": True},
        {"Weight": "0"},
    ],
)
def test_each_spelling_of_no_loss(flag):
    row = {"messages": [user("2+2?"), reply("5", **flag), user("No."), reply("4", weight=1, masked=False)]}
    assert targets(chats([row], "smollm2")) == ["4<|im_end|>"]


def test_which_replies_have_loss():
    talk = [user("Q"), reply("A"), user("R"), reply("B")]
    assert targets(chats([{"messages": talk}], "smollm2", train_on="last")) == ["B<|im_end|>"]
    assert targets(chats([{"prompt": talk[:3], "completion": talk[3:]}], "smollm2")) == ["B<|im_end|>"]
    assert targets(chats([{"history": [["Q", "A"]], "instruction": "R", "output": "B"}], "smollm2")) == [
        "A<|im_end|>B<|im_end|>"
    ]
    assert targets(chats([{"q": "Q", "a": 4}], "smollm2", prompt="q", completion="a")) == ["4<|im_end|>"]
    opened = chats([{"messages": [reply("Hello."), *talk[:2]]}], "smollm2")
    assert targets(opened) == ["A<|im_end|>"] and "1 chat that the assistant opens" in str(opened.summary())


def test_a_row_has_its_own_variables_for_the_template():
    rows = [
        {"messages": [user("Q"), reply("A")], "chat_template_kwargs": own} for own in ({"enable_thinking": True}, None)
    ]
    assert targets(chats(rows, template_options={"enable_thinking": False})) == [
        "<think>\n\n</think>\n\nA<|im_end|>",
        "A<|im_end|>",
    ]
    assert "2020-02-03" in text(chats(rows, "gptoss", template_options={"today": "2020-02-03"}))


@pytest.mark.parametrize(
    ("row", "template", "option"),
    [
        (REASONED, "smollm2", {"reasoning": False}),
        ({"messages": [user("Q"), reply("<think>R</think>A")]}, "deepseek_r1_distill", {"reasoning": False}),
        ({"messages": [user("Q"), reply("A")], "tools": TOOLS}, "smollm2", {"tools": None}),
        ({"messages": [user("Q"), reply("A")], "system": "S"}, "gemma", {"system": None}),
        ({"messages": [SYSTEM, user("Q"), reply("A")], "system": "Other"}, "smollm2", {"system": None}),
        (
            {"messages": [user("Q"), reply("A")], "label": False},
            "smollm2",
            {"filters": [["label", "in", [True, False]]]},
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "smollm2", {"completion": "chosen"}),
        ({"chosen": [user("Q"), reply("A")], "rejected": [user("Q"), reply("B")]}, "smollm2", {"completion": "chosen"}),
        (
            {"conversations": SHAREGPT[:1], "chosen": reply("A"), "rejected": reply("B")},
            "smollm2",
            {"completion": "chosen"},
        ),
    ],
)
def test_what_would_be_lost_is_an_error_whose_advice_works(row, template, option):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{next(iter(option))}="):
        chats([row], template)
    (found,) = targets(chats([row], template, **option))
    assert found.startswith("A<")


@pytest.mark.parametrize(
    ("messages", "template", "lost"),
    [
        ([user("Q"), call("Oslo")], "smollm2", "the tool call of message 2"),
        ([user("Q"), call("Oslo") | {"content": "Wait."}], "llama3_1", "some of a reply's content"),
        ([user("Q"), reply("Before</think>after")], "deepseek_r1_distill", "some of a reply's content"),
    ],
)
def test_a_lost_message_names_the_template_and_on_error(messages, template, lost):
    rows = [{"messages": messages}, {"messages": [user("Q"), reply("A")]}]
    options = {"tokenizer": tokenizer_for(template, special=False), "seq_len": 999}
    with pytest.raises(DataError, match=f"leaves out {lost}.*chat_template.*on_error"):
        module(Chat(jsonl("a.jsonl", rows)), **options)
    assert len(targets(module(Chat("a.jsonl", on_error="skip"), **options))) == 1


def test_a_column_that_is_named_must_be_there():
    with pytest.raises(DataError, match='no column "persona"'):
        chats([PLAIN], system="persona")


def test_inline_reasoning_stays_content_where_the_template_has_no_field():
    assert targets(chats([{"messages": [user("Q"), reply("<think>R</think> A")]}], "smollm2")) == [
        "<think>R</think> A<|im_end|>"
    ]


def test_a_prompt_that_a_reply_does_not_go_on_from_is_counted():
    data = chats([{"messages": [user("Q"), reply("<table>")]}], "deepseek_r1_distill")
    assert targets(data) == ["<table><｜end▁of▁sentence｜>"] and "1 answer trained without the end" in str(
        data.summary()
    )


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "template", ["qwen3", "gptoss", "llama3_1", "glm4_7", "deepseekv4_1_flash", "mistral_nemo", "phi4_mini"]
)
def test_nothing_in_a_row_can_open_or_close_a_turn(template, special):
    tokenizer = tokenizer_for(template, special)

    def row(words):
        tools = json.loads(json.dumps(TOOLS).replace("Looks up", words).replace("Which one", words))
        messages = [user(f"Q{words}"), call(f"O{words}"), result(f"F{words}"), reply(f"A{words}")]
        return {"messages": messages[::3]} if template == "phi4_mini" else {"messages": messages, "tools": tools}

    plain = tokenizer.apply_chat_template([user("Q"), reply("A"), user("Q")], return_dict=False)
    turn_ids = {i for i in plain if i >= 256 and "think" not in tokenizer.decode(i)}

    def turns(words, **options):
        ids = split_ids(Chat(jsonl("a.jsonl", [row(words)]), **options), tokenizer=tokenizer, seq_len=9000)
        return [i for i in ids if i in turn_ids], tokenizer.decode(ids)

    forged = "x" + "".join(map(tokenizer.decode, turn_ids))
    expected, whole = turns("zebra")
    for allowed in (None, "all"):
        assert turns(forged, allowed_special=allowed) == (expected, whole.replace("zebra", forged))


def test_other_special_tokens_may_be_allowed():
    tokenizer, rows = tokenizer_for("qwen3"), [{"messages": [user("<|user|>"), reply("A")]}] * 10
    with pytest.raises(DataError, match="10 of 10 documents spell"):
        chats(rows)
    found = (split_ids(Chat("a.jsonl", allowed_special=own), tokenizer=tokenizer, seq_len=99) for own in ("all", []))
    assert [ids.count(tokenizer.convert_tokens_to_ids("<|user|>")) for ids in found] == [10, 0]


def test_a_divided_chat_lands_in_one_split_and_inspect_shows_its_examples(capsys):
    rows = [{"messages": [user(f"Q{i}"), reply("A", reasoning="Hm."), user("R"), call("Oslo")]} for i in range(40)]
    tokenizer_for("qwen3").save_pretrained("tokenizer")
    data = module(Chat(jsonl("a.jsonl", rows)), tokenizer="./tokenizer", seq_len=300, val_fraction=0.3)
    train, val = data.summary().splits
    assert train.chats + val.chats == 40 and (train.documents, val.documents) == (2 * train.chats, 2 * val.chats)
    main(["inspect", "data=chat", "data.source.path=a.jsonl", "data.tokenizer=./tokenizer", "--rows", "1"])
    _, first, second = capsys.readouterr().out.split(" of 2 of one chat: a.jsonl, line ")
    assert "assistant\n⟧<think>\nHm.\n</think>\n\nA<|im_end|>⟦" in first
    assert "Hm." not in second and '"Oslo"}}\n</tool_call><|im_end|>⟦' in second


def test_an_overlong_chat_is_cut_with_no_end_token():
    rows = [{"messages": [user("Q"), reply("abcdefghijklmnop")]}]
    with pytest.warns(UserWarning, match="1 truncated.*70.6% of the targets of train. Set seq_len=37 to"):
        assert targets(chats(rows, "qwen3_instruct_2507", seq_len=24)) == ["abcde"]
        assert targets(chats(rows, "qwen3_instruct_2507", seq_len=24, overlong="truncate")) == ["abcd<|im_end|>"]
    with pytest.warns(UserWarning, match="1 rows are dropped, since nothing in them has loss") as caught:
        chats([*rows, {"messages": [user("Q")]}])
    assert not any("seq_len" in str(warning.message) for warning in caught)


def test_a_resume_names_the_option_that_changed():
    state = chats([CALLED]).state_dict()
    for change in ({"tools": None}, {"train_on": "last"}, {"history": "kept"}):
        with pytest.raises(ResumeError, match=f"{next(iter(change))} was"):
            chats([CALLED], **change).load_state_dict(state)
    with pytest.raises(ConfigError, match="today must be a date"):
        chats([CALLED], template_options={"today": "soon"})


@pytest.mark.parametrize("turn", [[user("Q"), reply("A")], [user("Q"), call("Oslo"), result("Fog."), reply("A")]])
def test_a_long_chat_is_rendered_a_few_times_where_history_is_kept(turn, monkeypatch):
    render, sizes = ChatTemplate.render, []
    monkeypatch.setattr(
        ChatTemplate, "render", lambda self, m, *a, **k: sizes.append(len(m)) or render(self, m, *a, **k)
    )
    data = chats([{"messages": turn * 200}], "qwen2_5", seq_len=60_000)
    assert targets(data)[0].count("<|im_end|>") == 100 * len(turn)
    assert sum(size > 10 for size in sizes) < 10


def test_a_model_that_is_fitted_on_calls_writes_one_and_stops():
    tokenizer, cities = tokenizer_for("qwen3"), ["Oslo", "Lima"]
    tools = [{"type": "function", "function": {"name": "weather"}}]
    rows = [{"messages": [user(city), call(city), result("Fog."), reply("Foggy.")], "tools": tools} for city in cities]
    data = module(
        Chat(jsonl("a.jsonl", rows)),
        tokenizer=tokenizer,
        seq_len=700,
        batch_size=4,
        batch_format="hf",
        trim_padding=True,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=data.vocab_size, **sizes))
    optimizer, (batch,) = torch.optim.Adam(model.parameters(), 3e-3), data.train_dataloader()
    for _ in range(150):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    prompt = tokenizer.apply_chat_template([user("Lima")], tools=tools, add_generation_prompt=True, return_tensors="pt")
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    ids = model.generate(**prompt, max_new_tokens=120, do_sample=False, eos_token_id=stop, pad_token_id=stop)[0]
    written = tokenizer.decode(ids[prompt["input_ids"].shape[1] :]).partition("<tool_call>")[2]
    called, _, rest = written.partition("</tool_call>")
    assert json.loads(called)["name"] == "weather" and json.loads(called)["arguments"]["city"] in cities
    assert rest == "<|im_end|>"


def test_other_processes_render_the_same_and_name_the_same_lines(monkeypatch):
    rows = [
        CALLED if i % 3 else {"messages": [user(f"{i}"), reply("A") if i != 30 else call("Oslo") | {"role": "x"}]}
        for i in range(60)
    ]
    monkeypatch.setattr("lm_datamodule.reading.text.READ_BYTES", 2000)
    monkeypatch.setattr(forked, "spare_processes", lambda: 0)
    here, before = chats(rows, on_error="skip"), set(multiprocessing.active_children())
    monkeypatch.setattr(forked, "spare_processes", lambda: 2)
    monkeypatch.setenv("LM_DATAMODULE_CACHE", "another")
    with pytest.raises(DataError, match="line 31: a message has the role"):
        chats(rows)
    there = chats(rows, on_error="skip")
    assert (text(there), targets(there), str(there.summary())) == (text(here), targets(here), str(here.summary()))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize(
    "given",
    [{"name": "weather", "args": {"city": "Oslo"}}, {"function": {"name": "weather"}, "arguments": {"city": "Oslo"}}],
)
def test_arguments_under_other_keys_are_read_or_refused(given):
    (found,) = targets(chats([{"messages": [user("Q"), reply("", tool_calls=[given])]}]))
    assert json.dumps(FUNCTION) in found
    with pytest.raises(DataError, match='has no "arguments", but other keys'):
        chats([{"messages": [user("Q"), reply("", tool_calls=[{"name": "weather", "kwargs": {"city": "Oslo"}}])]}])


def test_the_parameters_of_a_tool_are_read_or_refused():
    schema, expected = TOOLS[0]["function"]["parameters"], text(chats([CALLED], "gptoss"))
    described = {"name": "weather", "description": "Looks up the weather."}
    for more in ({"parameters": json.dumps(schema)}, {"input_schema": schema}):
        assert text(chats([CALLED | {"tools": [described | more]}], "gptoss")) == expected
    with pytest.raises(DataError, match="leaves out the parameter 'town'"):
        chats([CALLED | {"tools": [described | {"parameters": {"town": {"type": "str"}}}]}], "gptoss")


def test_a_completion_about_messages_is_text_and_a_number_stays_as_typed():
    about = json.dumps([user("a"), reply("b")])
    assert targets(chats([{"prompt": "Q", "completion": about}], "smollm2")) == [f"{about}<|im_end|>"]
    cells = {"prompt": json.dumps([user("Q")]), "completion": json.dumps([reply("A")])}
    assert targets(chats([cells], "smollm2")) == ["A<|im_end|>"]
    source = Chat(write("b.jsonl", '{"prompt": "Q", "completion": 1.50}'))
    assert targets(module(source, tokenizer=tokenizer_for("smollm2"), seq_len=200)) == ["1.50<|im_end|>"]
    with pytest.raises(DataError, match="no prompt. Name its column with prompt"):
        chats([{"question": "Q", "answer": "A"}], completion="answer")


def test_a_completion_may_repeat_its_prompt():
    talk = [user("yes"), reply("A"), user("R"), reply("B")]
    whole = chats([{"prompt": talk[:3], "completion": talk}], "smollm2")
    assert targets(whole) == ["B<|im_end|>"] and text(whole).count("yes") == 1
    assert text(chats([{"messages": talk, "chosen": "B"}], "smollm2", completion="chosen")) == text(whole)
    rows = [{"prompt": [user("yes"), call("Oslo")], "completion": [result("Fog."), reply("A"), *talk[:2]]}]
    assert text(chats(rows, "qwen2_5")).count("yes") == 2


@pytest.mark.parametrize("content", ["Первый абзац. <think>мысль</think> Второй.", "A b c. <think>x</think> A b c."])
def test_lost_content_is_found_in_any_script(content):
    source = Chat(jsonl("a.jsonl", [{"messages": [user("Q"), reply(content)]}]))
    with pytest.raises(DataError, match="leaves out some of a reply's content"):
        module(source, tokenizer=tokenizer_for("qwen3", special=False), seq_len=200)


def test_reasoning_with_no_opening_tag_is_reasoning():
    rows = [{"messages": [user("Q"), reply("R\n</think>\n\nA")]}]
    assert targets(chats(rows)) == targets(chats([REASONED]))
    for row in (*rows, {"messages": [user("Q"), reply("<think>R</think>A", reasoning="R")]}):
        assert targets(chats([row], "smollm2", reasoning=False)) == ["A<|im_end|>"]


def test_two_replies_in_a_row_follow_the_rule_or_are_refused():
    rows = [{"messages": [user("Q"), reply("A"), reply("B")]}]
    assert targets(chats(rows, "olmo3_instruct")) == ["A</s>B</s>"]
    with pytest.raises(DataError, match="joins a reply to the message before it"):
        chats(rows, "mistral_large_4")


def test_no_token_that_ends_a_message_can_be_allowed():
    tokenizer, source = (
        tokenizer_for("llama3_1"),
        Chat(jsonl("a.jsonl", [{"messages": [user("<|eom_id|>"), reply("A")]}]), allowed_special="all"),
    )
    assert tokenizer.convert_tokens_to_ids("<|eom_id|>") not in split_ids(source, tokenizer=tokenizer, seq_len=300)


def test_a_result_with_no_id_answers_the_call_before_it():
    bare = CALLED | {"messages": [user("Q"), call("Oslo"), {"role": "tool", "content": "Fog."}, reply("A")]}
    assert text(chats([bare], "gemma4")) == text(chats([CALLED], "gemma4"))


def test_columns_of_other_types_are_passed_over_or_named():
    pyarrow.parquet.write_table(
        pa.table({"prompt": ["Q", "R"], "completion": [b"A", b"\xe9"], "label": [[0, 1]] * 2}), "a.parquet"
    )
    with pytest.raises(DataError, match="a.parquet, row 2: .* not valid UTF-8"):
        module(Chat("a.parquet"), tokenizer=tokenizer_for("smollm2"), seq_len=200)
