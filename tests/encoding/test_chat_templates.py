"""Every reply on every real template, against `apply_chat_template` and against trl's training templates."""

import copy
import itertools
import json
import re

import pytest

from lm_datamodule import Chat, DataError
from tests.chat_templates import FOLDER, NAMES, TOOLS, call, reply, result, source, tokenizer_for, user
from tests.support import jsonl, module

SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = {
    "one turn": [user("Hello?"), reply("Apple.")],
    "three turns": [
        SYSTEM,
        user("One?"),
        reply("Apple."),
        user("Two?"),
        reply("Pear."),
        user("Three?"),
        reply("Plum."),
    ],
    "reasoning": [
        user("One?"),
        reply("Apple.", reasoning_content="Ponder."),
        user("Two?"),
        reply("Pear.", reasoning_content="Muse."),
    ],
    "a call": [user("Rain?"), call("Oslo"), result("Drizzle."), reply("Apple.")],
    "two calls": [
        user("Rain?"),
        call("Oslo"),
        result("Drizzle."),
        reply("Apple."),
        user("Two?"),
        call("Lima", 2),
        result("Fog.", 2),
        reply("Pear."),
    ],
}
# The tokens at which each family's generation stops, from the models' generation configs.
STOPS = re.compile(
    r"<\|(im_end|eot_id|eom_id|eot|return|call|user|observation|END_OF_TURN_TOKEN|content_model_end_sampling)\|>|</s>"
    r"|<｜end▁of▁sentence｜>|<end_of_(turn|utterance)>|<turn\|>|<\|tool_response>|</assistant>|<\|endoftext\|>"
)
# Where trl's masks start elsewhere than the generation prompt ends, and what lies between.
OPENINGS = {"nemotron": "<think>", "qwen3_([568]|thinking)": "\n", "diffusion_gemma": "<|turn>model\n"}


def examples_of(messages, tokenizer, tools=None, **options):
    """For each example: its ids, and the range of each run of targets."""
    data = module(
        Chat(jsonl("a.jsonl", [{"messages": messages, "tools": tools}]), **options), tokenizer=tokenizer, seq_len=4000
    )
    found = []
    for batch in data.train_dataloader():
        length = int((~batch["padding_mask"][0]).sum())
        targets = batch["targets"][0, :length].tolist()
        ids = batch["input_ids"][0, :length].tolist() + targets[-1:] * (targets[-1] >= 0)
        runs = re.finditer("1+", "0" + "".join("01"[target >= 0] for target in targets))
        found.append((ids, [run.span() for run in runs]))
    return found


def rendered(tokenizer, messages, tools, **options):
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)


def words_of(message):
    calls = [own["function"]["arguments"] for own in message.get("tool_calls", ())]
    return re.findall(r"[A-Z]\w+", json.dumps([message["content"], message.get("reasoning_content"), calls]))


def as_the_template_takes_it(messages, tokenizer, tools):
    """The first spelling of the chat in which the template shows every field in its turn. None if there is none."""
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    as_text = copy.deepcopy(messages)
    for function in (own["function"] for message in as_text for own in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"])
    other_key = [
        m | {"thinking": m["reasoning_content"], "reasoning": m["reasoning_content"]} if "reasoning_content" in m else m
        for m in messages
    ]
    for spelling in (messages, other_key, as_text, parts):
        try:
            texts = [
                rendered(tokenizer, spelling[: i + 1], tools, add_generation_prompt=m["role"] != "assistant")
                for i, m in enumerate(messages)
                if i or m is not SYSTEM
            ]
        except Exception:
            continue
        own = zip(
            [SYSTEM, *messages[1:]] if messages[0] is SYSTEM else messages, texts[:1] * (messages[0] is SYSTEM) + texts
        )
        if all(word in text for message, text in own for word in words_of(message)) and (
            not tools or "Looks up" in texts[0]
        ):
            return spelling
    return None


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*rewrites history")
@pytest.mark.parametrize("name", NAMES)
def test_each_reply_has_the_context_of_inference_and_loss_on_what_it_must_write(name):
    tokenizer = tokenizer_for(name)
    for kind, messages in CHATS.items():
        tools = TOOLS if "call" in kind else None
        if (spelling := as_the_template_takes_it(messages, tokenizer, tools)) is None:
            with pytest.raises(DataError, match="line 1: the chat template (leaves out|refuses)"):
                examples_of(messages, tokenizer, tools)
            continue
        examples = examples_of(messages, tokenizer, tools)
        found = [(tokenizer.decode(ids[:a]), tokenizer.decode(ids[a:b])) for ids, runs in examples for a, b in runs]
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        assert len(found) == len(replies), kind
        for (context, targets), i in zip(found, replies):
            prompt = rendered(tokenizer, spelling[:i], tools, add_generation_prompt=True)
            finished = rendered(tokenizer, spelling[: i + 1], tools)
            # Only an opening of reasoning that the finished turn lacks may be missing from the context.
            assert prompt.startswith(context), kind
            assert re.fullmatch(r"(\s|</?think>|<\|channel>thought|<channel\|>)*", prompt[len(context) :]), kind
            assert context == prompt or not finished.startswith(prompt), kind
            assert all(word in targets for word in words_of(messages[i])), kind
            stop = next(STOPS.finditer(targets))
            assert stop.end() == len(targets), kind
            # With the end of its context, it is the finished turn. GLM's stop token is the next turn's.
            turn = context[-7:] + (targets[: stop.start()] if name.startswith("glm") else targets)
            assert turn in finished and not re.search("[A-Z][a-z]+[.?]", finished.rpartition(turn)[2]), kind
            assert stop[0] == ("<|observation|>" if "tool_calls" in messages[i] else "<|user|>") or "glm" not in name
        if len(examples) > 1:
            ((ids, runs),) = examples_of(messages, tokenizer, tools, history="kept")
            assert [tokenizer.decode(ids[a:b]) for a, b in runs] == [targets for _, targets in found], kind
            assert tokenizer.decode(ids[: runs[0][0]]) == found[0][0], kind
            for (_, stop), (start, _), i, (context, _) in zip(runs, runs[1:], replies[1:], found[1:]):
                between = tokenizer.decode(ids[stop:start])
                assert context.endswith(between) and messages[i - 1]["content"] in between, kind
                assert not any(word in between for word in words_of(messages[i - 2])), kind
        for (ids, runs), (later, later_runs) in itertools.pairwise(examples):
            assert later[: later_runs[0][0]][: runs[-1][1]] != ids[: runs[-1][1]], f"{kind} is divided with no need"


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_masks_agree_with_the_training_templates_of_trl(name):
    tokenizer = tokenizer_for(name)
    for kind in ("one turn", "three turns", "a call"):
        messages, tools = CHATS[kind], TOOLS if "call" in kind else None
        if (spelling := as_the_template_takes_it(messages, tokenizer, tools)) is None:
            continue
        theirs = tokenizer.apply_chat_template(
            spelling, tools=tools, chat_template=source(f"{name}_training"), return_assistant_tokens_mask=True
        )
        (ids, runs), *others = examples_of(messages, tokenizer, tools)
        if not others and tokenizer.decode(theirs["input_ids"]).startswith(tokenizer.decode(ids)):
            their_runs = [run.span() for run in re.finditer("1+", "".join(map(str, theirs["assistant_masks"])))]
            their_texts = [tokenizer.decode(theirs["input_ids"][a:b]).rstrip() for a, b in their_runs]
            ours = [tokenizer.decode(ids[a:b]) for a, b in runs]
            for pattern, opening in OPENINGS.items():
                if re.match(pattern, name):
                    ours, their_texts = ([text.removeprefix(opening) for text in own] for own in (ours, their_texts))
            assert ours == their_texts, kind
