"""Against a stand-in for the Hub on loopback."""

import json
import shutil

import huggingface_hub
import pytest

from lm_datamodule import Chat, ConfigError, LMDataModule, ResumeError, Shards
from tests.servers import Hub
from tests.support import SMOL, firsts, jsonl, llmc, module, write


@pytest.fixture
def hub():
    yield (server := Hub())
    server.stop()


def shards(hub):
    return Shards("hf://datasets/owner/name/shards", storage_options={"endpoint": hub.url, "token": False})


def test_many_shards_take_a_few_api_calls_and_a_push_does_not_disturb_the_run(hub):
    for i in range(120):
        llmc(f"shards/{i}.bin", range(400 * i, 400 * i + 400))
    hub.commit()
    data = module(shards(hub), seq_len=100, val_fraction=0.1)
    state, calls = data.state_dict(), hub.api_calls
    llmc("shards/7.bin", [0] * 400)
    hub.commit()
    assert firsts(data.train_dataloader()) == list(range(0, 43_100, 100)) and list(data.val_dataloader())
    assert calls == hub.api_calls < 10
    with pytest.raises(ResumeError, match="shards/7.bin"):
        module(shards(hub), seq_len=100, val_fraction=0.1).load_state_dict(state)


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json"])
def test_an_outage_is_not_remembered_as_no_chat_template(hub, monkeypatch, tmp_path, file):
    shutil.copy(huggingface_hub.hf_hub_download(SMOL, "tokenizer.json"), "tokenizer.json")
    write("tokenizer_config.json", "{}")
    text = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    write(file, json.dumps({"chat_template": text}) if file.endswith(".json") else text)
    chat = Chat(jsonl("a.jsonl", [{"messages": [{"role": r, "content": "hi"} for r in ("user", "assistant")]}]))
    hub.commit()
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", huggingface_hub.HfApi(hub.url, token=False), raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda _: None)
    for revision in ("main", hub.head):
        hub.faults[f"/owner/name/resolve/{revision}/{file}"] = [503] * 99
    with pytest.raises(ConfigError, match="The Hub could not be asked"):
        LMDataModule(chat, tokenizer="owner/name").prepare_data()
    hub.faults.clear()
    assert module(chat, tokenizer="owner/name").trace(0)[0].text == "hi<|im_end|>hi<|im_end|>"
