import pytest
import transformers
from lightning.pytorch import LightningModule

from lm_datamodule import QA, Chat, ConfigError, DataError, LMDataModule, Mix, Text
from tests.chat_templates import TOOLS, call, reply, result, tokenizer_for, user
from tests.support import SMOL, byte_tokenizer, jsonl, module, rows, spelt
from tests.training import on_ranks, trainer


def questions(count):
    return jsonl("a.jsonl", ({"question": f"{i * 7}", "answer": f" {i} ", "text": "t" * i} for i in range(count)))


def prompts(batches):
    return [
        ids[mask == 1].tolist() for batch in batches for ids, mask in zip(batch["input_ids"], batch["attention_mask"])
    ]


def references(batches):
    return [reference for batch in batches for reference in batch["references"]]


@pytest.mark.filterwarnings("ignore:.*do not fit")
def test_prompts_are_left_padded_and_whole_and_references_are_as_typed():
    data = module(QA(questions(3), template="{question}: ", pad_token="<pad>"), batch_size=3, seq_len=3)
    (batch,) = data.prompt_dataloader("train")
    assert list(map(spelt, batch["input_ids"])) == ["_0:", "_7:", "14:"] and batch["references"] == [
        " 0 ",
        " 1 ",
        " 2 ",
    ]
    assert batch["attention_mask"].tolist() == [[0, 1, 1], [0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize("pack", [False, True])
def test_each_example_of_a_split_comes_once_over_all_ranks(pack):
    data = module(QA(questions(100), pack=pack, max_documents=50), seq_len=20, val_fraction=0.2)
    for split, loader in (("train", data.train_dataloader()), ("val", data.val_dataloader())):
        expected = sorted(spelt(i for row in rows(loader, "targets") for i in row if i >= 0).split("|")[:-1])
        for ranks, batch_size in ((1, 4), (2, 3), (3, 2), (60, 1)):
            other, by_rank = module(data.source, seq_len=20, val_fraction=0.2, batch_size=batch_size), []
            loader = other.prompt_dataloader(split)
            for rank in range(ranks):
                other.setup("validate", rank=rank, world_size=ranks)
                by_rank.append(list(loader))
                assert len(loader) == len(by_rank[-1])
            assert sorted(references(batch for own in by_rank for batch in own)) == expected


class Collecting(LightningModule):
    def predict_step(self, batch):
        return batch["references"]


def _predicted():
    data = LMDataModule(QA("a.jsonl"), tokenizer=byte_tokenizer(), batch_size=2, val_fraction=0)
    return trainer().predict(Collecting(), data.prompt_dataloader("train"))


def test_a_trainer_divides_them_between_its_ranks():
    questions(7)
    assert on_ranks(2, _predicted) == [[[" 0 ", " 1 "], [" 4 ", " 5 "]], [[" 2 ", " 3 "], [" 6 "]]]


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen2_5", "smollm2"])
def test_a_chat_has_the_prompt_that_a_server_would_give(template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL) if template == "smollm2" else tokenizer_for(template)
    talk = [user("One 1?"), reply("A"), user("Two?"), reply("B")]
    data = module(Chat(jsonl("a.jsonl", [{"messages": talk}])), tokenizer=tokenizer, seq_len=300)

    def expected(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    batches = list(data.prompt_dataloader("train"))
    assert (prompts(batches), references(batches)) == ([expected(talk[:3])], ["B"])
    assert data.prompt(talk[:3]) == expected(talk[:3]) and data.prompt("One 1?") == expected(talk[:1])
    with pytest.raises(DataError, match="prompt.*no messages"):
        data.prompt([])


def test_a_divided_chat_has_one_prompt_with_its_tools():
    tokenizer, talk = tokenizer_for("qwen3"), [user("Rain?"), call("Oslo"), result("Fog."), reply("A", reasoning="Hm.")]
    records = [{"messages": messages, "tools": TOOLS} for messages in (talk[:2], talk)]
    data = module(Chat(jsonl("a.jsonl", records)), tokenizer=tokenizer, seq_len=999)
    batches = list(data.prompt_dataloader("train"))
    assert references(batches) == ['{"name": "weather", "arguments": {"city": "Oslo"}}', "A"]
    expected = tokenizer.apply_chat_template(talk[:1], tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert prompts(batches)[0] == data.prompt({"messages": talk[:1], "tools": TOOLS}) == expected


def test_a_mix_gives_those_of_its_sources_that_have_prompts():
    data = module(Mix({"text": Text(questions(9)), "qa": QA("a.jsonl")}), tokenizer=byte_tokenizer(), seq_len=9)
    assert rows(data.prompt_dataloader("train"), "source_ids") == [1] * 9
    for split, message in (("val", "no val split"), ("validation", "no split called")):
        with pytest.raises(ConfigError, match=message):
            data.prompt_dataloader(split)
    with pytest.raises(ConfigError, match="needs a QA or Chat source"):
        module(Text("a.jsonl")).prompt_dataloader("train")


def test_a_skipped_row_does_not_take_the_place_of_its_twin():
    path = jsonl("a.jsonl", ({"messages": [user("Q"), reply("A", **more)]} for more in ({"reasoning": "R"}, {})))
    data = module(Chat(path, on_error="skip"), tokenizer=tokenizer_for("smollm2"), seq_len=200)
    assert references(data.prompt_dataloader("train")) == ["A"]
    with pytest.raises(DataError, match="has no content"):
        data.prompt(None)
