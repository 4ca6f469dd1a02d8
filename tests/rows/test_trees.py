"""`share_prefixes`: each target keeps the context that it has in its example alone."""

import random
import re
from collections import Counter

import pytest

from lm_datamodule import Chat, ConfigError, DataError, Mix, Pairs, ResumeError, Text, cu_seqlens, sdpa_mask
from lm_datamodule.cli.gpt import GPT
from tests.loading.test_examples import DIVIDING
from tests.support import PLAIN_CHAT, byte_tokenizer, jsonl, module, plain, rows, spelt, write

pytestmark = pytest.mark.filterwarnings("ignore:.*(do not fit|also evaluated|divides|lose)")
SHARED = {"pack": True, "share_prefixes": True}
# As Qwen3's does with reasoning, this one writes the last reply in another way than the earlier ones.
SYSTEM_FIRST = DIVIDING.replace("m.role == 'user'", "m.role != 'assistant'")
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{% if loop.revindex < 3 and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{{ m.content }}:"
    "{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}"
)
# This one keeps the reply, and changes only its stop token, as gpt-oss does.
OTHER_STOP = PLAIN_CHAT.replace(
    "<end>", "{% if loop.last and m.role == 'assistant' %}<|endoftext|>{% else %}<end>{% endif %}"
)


def turns(*texts, system=None):
    messages = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def trained(batches):
    """Count each target with all that it sees, and with the number of its example where batches give one."""
    found = Counter()
    for batch in plain(batches):
        for line, (inputs, depths) in enumerate(zip(batch["input_ids"], batch["position_ids"])):
            for query, target in enumerate(batch["targets"][line]):
                if "attention_ends" in batch:
                    seen = [key for key in range(query + 1) if query < batch["attention_ends"][line][key]]
                else:
                    seen = range(query - depths[query], query + 1)
                if batch["padding_mask"][line][query]:
                    assert target == -100 and ("document_ids" in batch or seen == [query])
                elif target != -100:
                    assert [depths[key] for key in seen] == list(range(len(seen)))
                    number = "example_ids" in batch and batch["example_numbers"][batch["example_ids"][line][query]]
                    found[spelt([inputs[key] for key in seen]), target, number] += 1
    return found


def inputs_in(batches):
    return sum(int((~batch["padding_mask"]).sum()) for batch in batches)


def test_a_divided_chat_is_one_tree():
    path = jsonl("a.jsonl", [{"messages": turns("ab", "c", "d", "e")}])
    data = module(Chat(path, chat_template=DIVIDING, **SHARED), seq_len=14)
    (batch,) = plain(data.train_dataloader())
    assert (spelt(batch["input_ids"][0]), spelt(batch["targets"][0])) == ("ab:*c:c|d:*e||", "..*c|....*e|..")
    assert batch["position_ids"][0][:12] == [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8]
    assert batch["attention_ends"] == [[12, 12, 5, 5, 5, *[12] * 7, 13, 14]] and "document_ids" not in batch
    assert ("remark", "after 2 shared tokens") in data.trace(0)[0].runs


@pytest.mark.parametrize("seed", range(16))
def test_every_target_of_a_chat_sees_what_it_sees_alone(seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices("ab", k=rng.randint(1, 6)))

    systems = [None, "s" * 20, "s" * 20 + "t" * 24, "u" * 30]
    chats = [turns(*(text() for _ in range(2 * rng.randint(1, 5))), system=rng.choice(systems)) for _ in range(40)]
    for chat in chats:
        chat[-1]["weight"] = int(rng.random() < 0.8 or len(chat) < 4)
    path = jsonl("a.jsonl", ({"messages": chat} for chat in chats))
    options = {"chat_template": [SYSTEM_FIRST, SYSTEM_LAST, OTHER_STOP, PLAIN_CHAT][seed % 4], "keep_end": seed > 11}
    options |= {"carry": []} if seed > 7 else {"overlong": rng.choice(["cut", "truncate", "drop"])}
    shape = {"seq_len": 700 if seed > 7 else rng.choice([60, 90]), "val_fraction": 0.2, "trim_padding": seed % 3 == 0}
    alone, shared = (module(Chat(path, **options | more), **shape) for more in ({"pack": True}, SHARED))
    for loader in ("train_dataloader", "val_dataloader"):
        assert trained(getattr(shared, loader)()) == trained(getattr(alone, loader)()) != Counter()
    assert inputs_in(shared.train_dataloader()) < inputs_in(alone.train_dataloader())


@pytest.mark.parametrize("template", [PLAIN_CHAT, SYSTEM_FIRST, False])
def test_a_pair_has_its_prompt_once_and_each_side_its_own_targets(template):
    def sides(n):
        if not template:
            return {"prompt": f"{n} " + "p" * n + ": ", "chosen": "same, yes", "rejected": "same, no"}
        earlier, later = [f"{n}" + "p" * n, "r", "q"], ["more", "end"] * (n % 2)
        return {"chosen": turns(*earlier, "same, yes", *later), "rejected": turns(*earlier, "same, no")}

    path = jsonl("a.jsonl", map(sides, range(20)))
    alone, shared = (
        module(Pairs(path, chat_template=template, carry=[], **more), seq_len=160) for more in ({"pack": True}, SHARED)
    )
    assert trained(shared.train_dataloader()) == trained(alone.train_dataloader())
    assert sum(spelt(row).count("p") for row in rows(shared.train_dataloader())) == sum(range(20))
    assert sum(batch["loss_divisor"] for batch in shared.train_dataloader()) == 20


def test_a_pair_fits_where_its_prompt_fits_once():
    path = jsonl("a.jsonl", [{"prompt": "prompt: ", "chosen": "aaaaaa", "rejected": "bbbbbb"}])

    def targets(seq_len, **options):
        data = module(Pairs(path, chat_template=False, **SHARED, **options), seq_len=seq_len)
        return spelt(rows(data.train_dataloader(), "targets")[0])

    assert targets(22, overlong="error") == "...... aaaaaa| bbbbbb|" and targets(14) == "...... aaa bbb"
    with pytest.raises(DataError, match="this pair has 23 tokens"):
        targets(14, overlong="error")


def test_a_common_system_prompt_stands_once_in_each_row():
    chats = ({"messages": turns(f"{n:03}" + "?" * 40, "!" * 50, system="s" * 2000)} for n in range(1000))
    path = jsonl("a.jsonl", chats)
    alone, shared = (
        module(Chat(path, chat_template=PLAIN_CHAT, **more), seq_len=8192) for more in ({"pack": True}, SHARED)
    )
    assert (len(alone.train_dataloader()), len(shared.train_dataloader())) == (334, 16)
    assert {spelt(row).count("s") for row in rows(shared.train_dataloader())} == {2001}


def test_trees_mix_with_windows_and_masks_and_resume_on_workers():
    chats = [{"messages": turns(f"{n}" + "?" * 50, "a", "b", "c")} for n in range(30)]
    path, held = jsonl("a.jsonl", chats), jsonl("b.jsonl", chats[:1])

    def made(sharing=SHARED, **options):
        chat = Chat(path, val_path=held, chat_template=DIVIDING, **sharing)
        mix = Mix({"chat": chat, "text": Text(write("a.txt", "text " * 100))})
        return module(mix, seq_len=130, tokenizer=byte_tokenizer(), **options)

    contexts = [context for context, _, _ in trained(made().predict_dataloader("train"))]
    assert sum(context.startswith("0?") for context in contexts) <= 1 < sum(c.startswith("1?") for c in contexts)
    data = made(shuffle=True)
    expected, batches = plain(made(shuffle=True).train_dataloader()), iter(data.train_dataloader())
    first = plain(next(batches) for _ in range(5))
    (resumed := made(shuffle=True, num_workers=1)).load_state_dict(data.state_dict())
    assert first + plain(resumed.train_dataloader()) == expected
    with pytest.raises(ResumeError, match="share_prefixes"):
        made({"pack": True}, shuffle=True).load_state_dict(data.state_dict())


def test_the_built_in_model_has_the_loss_of_the_separate_examples():
    path = jsonl("a.jsonl", ({"messages": turns("a" * n, "b", "c", "d")} for n in range(1, 6)))
    model = GPT(260, 99, None, width=8, layers=1, heads=2)
    alone, shared = (
        sum(model(batch).sum().item() for batch in module(source, seq_len=99).train_dataloader())
        for source in (Chat(path, chat_template=DIVIDING), Chat(path, chat_template=DIVIDING, **SHARED))
    )
    assert shared == pytest.approx(alone, rel=1e-6)


def test_the_masks_take_attention_ends_in_place_of_document_ids():
    path = jsonl("a.jsonl", [{"messages": turns("ab", "c", "d", "e")}])
    (batch,) = module(Chat(path, chat_template=DIVIDING, **SHARED), seq_len=14).train_dataloader()
    assert sdpa_mask(batch["attention_ends"]).equal(sdpa_mask(batch))
    for given in (batch, batch["attention_ends"]):
        with pytest.raises(ConfigError, match="takes document_ids"):
            cu_seqlens(given)


@pytest.mark.parametrize("sharing", [{"pack": True}, SHARED])
def test_a_divided_pair_that_is_too_long_is_dropped_or_gets_a_length_that_will_do(sharing):
    long = {
        side: turns("q" * 10, text, "r" * 10, text) for side, text in (("chosen", "a" * 10), ("rejected", "b" * 10))
    }
    path = jsonl("a.jsonl", [long, {"chosen": turns("x", "y"), "rejected": turns("x", "z")}])

    def pairs(seq_len, **options):
        data = module(Pairs(path, chat_template=DIVIDING, **sharing, **options), seq_len=seq_len)
        return sum(batch["num_pairs"] for batch in data.train_dataloader())

    with pytest.raises(DataError, match="line 1") as caught:
        pairs(40)
    assert (pairs(int(re.search(r"seq_len=(\d+)", str(caught.value))[1])), pairs(60, overlong="drop")) == (2, 1)


def test_what_cannot_hold_a_tree_is_refused():
    with pytest.raises(ConfigError, match="needs pack=True"):
        Chat("a.jsonl", share_prefixes=True)
    with pytest.raises(ConfigError, match='Use "dict"'):
        module(Chat("a.jsonl", **SHARED), batch_format="hf")
