"""The forms that public data sets give chats, pairs and ids. In an expected text, [ ] marks loss and | is EOS."""

import itertools
import json

import datasets
import pytest
import torch
import transformers

from lm_datamodule import QA, Chat, DataError, Mix, Pairs, Text, Tokenized
from tests.support import SMOL, byte_tokenizer, jsonl, module, spelt, split_ids, text_of, write

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# Only the last reply has its mark, so each reply needs an example of its own.
DIVIDING = TEMPLATE.replace("{{ m.role }}:", "{{ m.role }}:{% if loop.last and m.role == 'assistant' %}*{% endif %}")


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name="tide", **arguments):
    return {"name": name, "arguments": arguments}


def part(text, **more):
    return {"type": "text", "text": text, **more}


def marked(kind, record, seq_len=400, **options):
    """Each line of the first batch, through its last target."""
    options = options if kind in (QA, Tokenized) else {"chat_template": TEMPLATE} | options
    batch = next(
        iter(module(kind(dataset=[record], **options), seq_len=seq_len, tokenizer=byte_tokenizer()).train_dataloader())
    )
    lines = []
    for inputs, targets in zip(batch["input_ids"].tolist(), batch["targets"].tolist()):
        stop = 1 + max(at for at, target in enumerate(targets) if target >= 0)
        tokens = [(False, inputs[0])] + [(t >= 0, t if t >= 0 else i) for i, t in zip([*inputs[1:], 0], targets[:stop])]
        runs = (
            (has_loss, spelt(token for _, token in run)) for has_loss, run in itertools.groupby(tokens, lambda t: t[0])
        )
        lines.append("".join(f"[{text}]" if has_loss else text for has_loss, text in runs))
    return lines


TIDE = 'assistant:[tide{"port": "Hull"}|]'
CHATS = {
    "history": (
        {"prompt": "B?", "completion": "b", "history": [["A?", "a"]]},
        "user:A?|assistant:[a|]user:B?|assistant:[b|]",
    ),
    "loss_scale": (
        {"messages": [user("A?"), reply("a", loss_scale=0.0), user("B?"), reply("b", loss_scale=1.0)]},
        "user:A?|assistant:a|user:B?|assistant:[b|]",
    ),
    "a part with no loss": (
        {"messages": [user("A?"), reply([part("Six.", train=False), part(" No, eight.", train=True)])]},
        "user:A?|assistant:Six.[ No, eight.|]",
    ),
    "parts that repeat, after reasoning, and are trimmed": (
        {
            "messages": [
                user("A?"),
                reply([part(" a."), part("a.", weight=0), part("a."), part("é. ", weight=0)], reasoning="a.a.a.é."),
            ]
        },
        "user:A?|assistant:[(a.a.a.é.)a.]a.[a.]é.[|]",
    ),
    "no part with loss": (
        {"messages": [user("A?"), reply([part("a", train=False)]), user("B?"), reply("b")]},
        "user:A?|assistant:a|user:B?|assistant:[b|]",
    ),
    "calls as roles": (
        {
            "messages": [
                user("A?"),
                *({"role": "tool_call", "content": json.dumps(call(n=n))} for n in (1, 2)),
                {"role": "tool_response", "content": "x"},
                reply("a"),
            ]
        },
        'user:A?|assistant:[tide{"n": 1}tide{"n": 2}|]tool:x|assistant:[a|]',
    ),
    "calls and results as parts": (
        {
            "messages": [
                user("A?"),
                reply([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": "x"}, part("So?")]),
                reply("a"),
            ]
        },
        f"user:A?|{TIDE}tool:x|user:So?|assistant:[a|]",
    ),
    "reasoning as parts": (
        {"messages": [user("A?"), reply("a", reasoning_content=[part("hm")])]},
        "user:A?|assistant:[(hm)a|]",
    ),
    "arguments that are encoded twice": (
        {
            "messages": [
                user("A?"),
                reply("", tool_calls=[{"name": "tide", "arguments": json.dumps('{"port": "Hull"}')}]),
            ]
        },
        f"user:A?|{TIDE}",
    ),
    "functions, padded with nulls": (
        {
            "messages": [user("A?"), reply("", function_call=call(port="Hull", day=None, hour=None))],
            "functions": [{"name": "tide", "parameters": {"properties": {"day": None, "hour": {"default": None}}}}],
        },
        '[{"type": "function", "function": {"name": "tide", "parameters": '
        '{"properties": {"hour": {"default": null}}}}}]user:A?|assistant:[tide{"port": "Hull", "hour": null}|]',
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_read_as_it_is(name):
    assert marked(Chat, CHATS[name][0]) == [CHATS[name][1]]


def test_a_column_says_whether_the_model_thinks():
    template = "{% if enable_thinking is false %}quick {% endif %}" + TEMPLATE
    assert (
        marked(Chat, {"prompt": "A?", "completion": "a", "enable_thinking": False}, chat_template=template)[0][:6]
        == "quick "
    )


def test_a_truncated_reply_with_a_part_that_has_no_loss_ends_in_its_stop_token():
    record = {"messages": [user("A?"), reply([part("abcdefgh"), part(".x.", train=False), part("z")])]}
    assert marked(Chat, record, seq_len=22, overlong="truncate") == ["user:A?|assistant:[abcd|]"]


@pytest.mark.parametrize(
    ("kind", "records", "message", "transform", "expected"),
    [
        (
            Chat,
            [{"messages": [{"human": "A?", "assistant": "a"}]}],
            'a message has no "role", but the keys',
            lambda record: {
                "messages": [user(record["messages"][0]["human"]), reply(record["messages"][0]["assistant"])]
            },
            "user:A?|assistant:a|",
        ),
        (
            Pairs,
            [{"prompt": "A?", "chosen": [reply("a")], "rejected": [reply("b"), reply("c")]}],
            "is a list of replies in a row",
            lambda record: [record | {"rejected": [one]} for one in record["rejected"]],
            "".join(f"user:A?|assistant:{side}|" for side in "abac"),
        ),
        (
            Pairs,
            [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in ("A?", None)],
            'row 2: "prompt" is null, so the sides would train as bare text',
            lambda record: record if record["prompt"] else None,
            "user:A?|assistant:a|user:A?|assistant:b|",
        ),
        (
            Tokenized,
            [{"input_ids": [97, 98], "labels": labels} for labels in (None, [-100, 98])],
            'row 1: "labels" is null, so all its tokens would have loss',
            lambda record: record | {"labels": record["labels"] or record["input_ids"]},
            "abab",
        ),
    ],
)
def test_a_refusal_names_the_cause_and_its_advice_works(kind, records, message, transform, expected):
    options = {} if kind is Tokenized else {"chat_template": TEMPLATE}
    with pytest.raises(DataError, match=f"{message}.*transform"):
        module(kind(dataset=records, **options), seq_len=64)
    assert text_of(kind(dataset=records, transform=transform, **options), seq_len=64) == expected


def test_a_null_mask_is_fine_beside_another_or_if_it_is_ignored():
    record = {"input_ids": list(b"abc"), "labels": None}
    assert marked(Tokenized, record | {"loss_mask": [0, 0, 1]}) == ["ab[c]"]
    assert marked(Tokenized, record, ignore=["labels"]) == ["a[bc]"]


def test_other_names_for_the_masks_and_edges_of_ids():
    assert marked(Tokenized, {"input_ids": list(b"abcd"), "label_mask": [False, False, True, True]}) == ["ab[cd]"]
    packed = {"input_ids": list(b"abcdwxyz"), "loss_mask": [0, 1, 1, 0] * 2, "seq_start_id": [0, 4]}
    (batch,) = module(Tokenized(dataset=[packed]), seq_len=3, batch_size=2).train_dataloader()
    assert list(map(spelt, batch["targets"])) == [".cd", ".yz"]


def sides_with_calls():
    def side(name):
        return [reply("", tool_calls=[call(name)]), {"role": "tool", "content": "x"}, reply("Done.")]

    shared = [user("A?"), reply("a"), user("B?")]
    return {"chosen": shared + side("tide"), "rejected": shared + side("moon")}


def test_a_pair_has_loss_on_every_reply_from_the_first_that_differs():
    start = "user:A?|assistant:a|user:B?|assistant:"
    assert marked(Pairs, sides_with_calls()) == [
        f"{start}[{name}{{}}|]tool:x|assistant:[Done.|]" for name in ("tide", "moon")
    ]
    assert marked(Pairs, sides_with_calls(), train_on="last")[0] == f"{start}tide{{}}|tool:x|assistant:[Done.|]"


def test_a_side_that_the_template_divides_needs_pack_and_stays_one_side():
    records = [sides_with_calls(), {"chosen": [user("C?"), reply("c")], "rejected": [user("C?"), reply("d")]}] * 3
    with pytest.raises(DataError, match='divides a side of this pair.* Set pack=True, or set train_on="last"'):
        module(Pairs(dataset=records, chat_template=DIVIDING), seq_len=400)
    data = module(Pairs(dataset=records, chat_template=DIVIDING, pack=True), seq_len=400, batch_size=3)
    data.setup("fit", accumulate=2)
    (batch,) = data.train_dataloader()
    sides = [spelt(batch["targets"][batch["side_ids"] == side]) for side in range(2 * batch["num_pairs"])]
    assert sorted(zip(sides[::2], sides[1::2])) == [("*c|", "*d|")] * 3 + [("*tide{}|*Done.|", "*moon{}|*Done.|")] * 3
    assert batch["loss_divisor"] == 6 / 2 and sum(len(row.places) for row in data.trace(0)) == 6


@pytest.mark.parametrize(
    ("record", "options", "chosen"),
    [
        ({"prompt": "A has", "chosen": " eight", "rejected": "six"}, {}, "A has[ eight|]"),
        ({"prompt": "A:\n", "chosen": "8", "rejected": "6"}, {}, "A:\n[8|]"),
        ({"question": "A?", "chosen": "8", "rejected": "6"}, {}, "A?\n[8|]"),
        ({"prompt": "A=", "chosen": "8", "rejected": "6"}, {"chat_template": False}, "A=[8|]"),
        ({"prompt": "A?", "chosen": "8<|endoftext|>", "rejected": "6"}, {"allowed_special": "all"}, "A?\n[8|]"),
        ({"chosen": "A? 8<|endoftext|>", "rejected": "A? 6"}, {"allowed_special": "all"}, "A? [8|]"),
    ],
)
def test_pairs_of_text(record, options, chosen):
    assert marked(Pairs, record, **{"chat_template": None} | options)[0] == chosen


def test_pairs_that_spell_the_templates_turns_are_taken_as_they_stand():
    record = {
        "prompt": "<|im_start|>user\nA?<|im_end|>\n<|im_start|>assistant\n",
        "chosen": "8<|im_end|>\n",
        "rejected": "6",
    }
    data = module(source := Pairs(dataset=[record], allowed_special="all"), tokenizer=SMOL, seq_len=32)
    expected = f"{record['prompt']}8<|im_end|>\n{record['prompt']}6<|im_end|>"
    assert data.decode(split_ids(source, tokenizer=SMOL, seq_len=32)) == expected


def test_a_text_that_ends_in_eos_gets_no_second():
    records = [{"text": "One.<|endoftext|>"}, {"text": "Two."}]
    assert text_of(Text(dataset=records, allowed_special="all")) == "One.|Two.|"
    assert text_of(Text(dataset=records[1:], template="{text}<|endoftext|>")) == "Two.|"
    assert marked(QA, {"question": "A?", "answer": "a<|endoftext|>"}, allowed_special="all") == ["A?\n[a|]"]


def test_an_empty_question_gets_a_warning():
    with pytest.warns(UserWarning, match="a.csv: the question is empty in 1 row"):
        module(QA(write("a.csv", "question,answer\n,Eight.\n")), seq_len=16)


@pytest.mark.parametrize("template", [TEMPLATE, DIVIDING])
def test_the_prompt_of_a_chat_is_that_of_its_last_reply_on_any_template_and_generates_in_a_mix(template):
    path = jsonl("a.jsonl", [{"messages": [user("A?"), reply("a"), user("B?"), reply("b")]}])
    chat = Chat(jsonl("b.jsonl", [{"prompt": "C?", "completion": "c"}]), val_path=path, chat_template=template)
    (batch,) = module(Mix({"chat": chat}), seq_len=64, batch_size=4, tokenizer=byte_tokenizer()).prompt_dataloader()
    assert batch["references"] == ["b"] and spelt(batch["input_ids"][0]) == "user:A?|assistant:a|user:B?|assistant:"
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=260, n_layer=1, n_head=1, n_embd=4))
    output = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=1)
    assert output.shape[1] == 1 + batch["input_ids"].shape[1]


ASKED, BLUE, GREEN = [user("What colour is the sky?")], [reply("It is blue.")], [reply("It is green.")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"prompt": ASKED, "chosen": BLUE, "rejected": GREEN},
        {"chosen": ASKED + BLUE, "rejected": ASKED + GREEN},
    ],
)
def test_trls_forms_of_pairs_have_the_ids_and_targets_of_its_dpo_trainer(record):
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), n_layer=1, n_head=1, n_embd=4)
    )
    table, arguments = (
        datasets.Dataset.from_list([record]),
        trl.DPOConfig("out", use_cpu=True, bf16=False, report_to=[]),
    )
    peer = trl.DPOTrainer(
        model, ref_model=type(model)(model.config), args=arguments, train_dataset=table, processing_class=tokenizer
    )
    theirs, is_chat = peer.data_collator([peer.train_dataset[0]]), isinstance(record["chosen"], list)
    source = Pairs(dataset=table, chat_template=None if is_chat else False, keep_end=True)
    (ours,) = module(source, tokenizer=SMOL, seq_len=theirs["input_ids"].shape[1], batch_format="hf").train_dataloader()
    is_real, has_loss = theirs["attention_mask"].bool(), theirs["completion_mask"].bool()
    assert ours["attention_mask"].bool().equal(is_real) and ours["input_ids"][is_real].equal(
        theirs["input_ids"][is_real]
    )
    if is_chat:  # the newline after the stop token, which a model never writes
        has_loss[torch.arange(2), is_real.sum(1) - 1] = False
    assert (ours["labels"] != -100).equal(has_loss)
