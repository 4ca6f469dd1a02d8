"""For chats, pairs and "hf" batches, a tokenizer's name or folder means what AutoTokenizer makes of it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

from lm_datamodule import Chat, ConfigError, LMDataModule, Mix, Pairs, ResumeError, Text
from lm_datamodule.cli.main import main
from tests.chat_templates import TOOLS, reply, user
from tests.support import PLAIN_CHAT, SMOL, jsonl, module, plain, rows, write

TEXT = "They ate ¾ of it.  2 were left."  # SmolLM2's tokenizer.json cuts at each digit first, and transformers does not
MESSAGES = [user(TEXT), reply(TEXT)]
TURNS = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def smol():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(autouse=True)
def files():
    jsonl("a.jsonl", [{"messages": MESSAGES, "text": TEXT}] * 9)
    jsonl("pairs.jsonl", [{"prompt": TEXT, "chosen": TEXT, "rejected": "No."}])


def folder(**config):
    """SmolLM2's files without its chat template."""
    stored = json.loads(Path(hf_hub_download(SMOL, "tokenizer_config.json")).read_bytes())
    write("saved/tokenizer_config.json", json.dumps(stored | {"chat_template": None} | config))
    shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), "saved")
    return "saved"


def as_stored(text):
    return tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")).encode(text).ids


def batches(source, tokenizer, **options):
    return plain(module(source, tokenizer=tokenizer, **{"seq_len": 80} | options).train_dataloader())


def first_text(source, tokenizer, **options):
    return module(source, tokenizer=tokenizer, seq_len=80, **options).trace(0)[0].text


def test_a_chat_gets_the_ids_of_transformers_and_with_a_file_those_of_the_file(smol):
    text = smol.apply_chat_template(MESSAGES, tokenize=False).removesuffix("<|im_end|>\n")
    assert smol.encode(text) != as_stored(text)
    saved = folder(chat_template=smol.chat_template)
    for name, expected in ((SMOL, smol.encode), (saved, smol.encode), (f"{saved}/tokenizer.json", as_stored)):
        data = module(Chat("a.jsonl"), tokenizer=name, seq_len=80)
        assert rows(data.train_dataloader())[0][: len(expected(text))] == expected(text)
        assert data.encode(TEXT) == expected(TEXT)
        assert data.prompt(TEXT) == expected(text.removesuffix(TEXT))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Pairs("pairs.jsonl"), {}),
        (Text("a.jsonl"), {"batch_format": "hf", "seq_len": 16}),
        (Mix({"text": Text("a.jsonl"), "chat": Chat("a.jsonl")}, epoch_rows=8), {"seq_len": 80}),
    ],
)
def test_the_name_gives_the_batches_of_the_object(smol, source, options):
    file = hf_hub_download(SMOL, "tokenizer.json")
    assert batches(source, SMOL, **options) == batches(source, smol, **options) != batches(source, file, **options)


def test_plain_text_keeps_the_file_also_beside_an_evaluation_set_of_chats(smol):
    sets = {"chats": Chat(jsonl("b.jsonl", [{"messages": [user("Left?"), reply(TEXT)]}]))}
    named, given = (module(Text("a.jsonl"), tokenizer=t, eval_sets=sets, eval_seq_len=80) for t in (SMOL, smol))
    assert named.encode(TEXT) == as_stored(TEXT)
    assert plain(named.train_dataloader()) == batches(Text("a.jsonl"), SMOL, seq_len=4)
    assert plain(named.val_dataloader()[0]) == plain(given.val_dataloader()[0])


def test_without_transformers_a_name_means_the_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert module(Text("a.jsonl"), tokenizer=SMOL, batch_format="hf").encode(TEXT) == as_stored(TEXT)


def test_a_folders_templates_are_found_and_an_edit_is_noticed():
    write(f"{folder()}/chat_template.json", json.dumps({"chat_template": "processor:" + TURNS}))
    assert first_text(Chat("a.jsonl"), "saved").startswith("processor:They")
    write("saved/chat_template.jinja", "tokenizer:" + TURNS)
    assert first_text(Chat("a.jsonl"), "saved").startswith("tokenizer:They")
    write("saved/additional_chat_templates/tool_use.jinja", "{{ tools | tojson }}" + TURNS)
    with_tools = Chat(jsonl("b.jsonl", [{"messages": MESSAGES, "tools": TOOLS}]))
    expected = transformers.AutoTokenizer.from_pretrained("saved").apply_chat_template(MESSAGES, TOOLS, tokenize=False)
    assert "weather" in expected == module(with_tools, tokenizer="saved", seq_len=200).trace(0)[0].text


def test_a_tokenizers_own_code_is_never_run():
    write("saved/custom.py", "open('ran', 'w').close()")
    folder(tokenizer_class="Custom", auto_map={"AutoTokenizer": ["custom.Custom", None]})
    chat = Chat("a.jsonl", chat_template=TURNS)
    with pytest.raises(ConfigError, match="pass the object, or give the path of its tokenizer.json"):
        first_text(chat, "saved")
    assert first_text(chat, "saved/tokenizer.json") == f"{TEXT}<|im_end|>" * 2 and not Path("ran").exists()


def test_a_folder_needs_a_vocabulary_and_nothing_else():
    chat = Chat("a.jsonl", chat_template=TURNS)
    write("saved/config.json", json.dumps({"model_type": "gpt2"}))
    with pytest.raises(ConfigError, match="no tokenizer.json at saved"):
        first_text(chat, "saved")
    Path("saved/config.json").unlink()
    shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), "saved")
    assert first_text(chat, "saved") == f"{TEXT}<|im_end|>" * 2


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_warm_start_imports_no_tokenizer_library(is_folder):
    name = folder(chat_template=TURNS) if is_folder else SMOL
    arguments = ["prepare", "data=chat", "data.source.path=a.jsonl", f"data.tokenizer={name}", "data.val_fraction=0"]
    main(arguments)
    check = "assert not {'transformers', 'tokenizers', 'huggingface_hub'} & sys.modules.keys()"
    code = f"import sys; from lm_datamodule.cli.main import main; main({arguments}); {check}"
    assert b"Ready in" in subprocess.check_output([sys.executable, "-c", code])


def test_a_run_keeps_the_meaning_that_it_began_with(smol):
    for began, now, expected in (("hf", "dict", smol.encode), ("dict", "hf", as_stored)):
        state = module(Text("a.jsonl"), tokenizer=SMOL, batch_format=began).state_dict()
        held = LMDataModule(Text("a.jsonl"), tokenizer=SMOL, batch_format=now, seq_len=4, shuffle=False, val_fraction=0)
        for data in (held, module(Text("a.jsonl"), tokenizer=SMOL, batch_format=now)):
            data.load_state_dict(state)
            assert data.encode(TEXT) == expected(TEXT)
            assert rows(data.train_dataloader())[1] == expected(TEXT)[4:8]


def test_a_run_has_one_meaning_for_added_sources_too_unless_none_remains(smol):
    options = {"tokenizer": SMOL, "seq_len": 80}
    state = module(Text("a.jsonl"), **options).state_dict()
    (data := module(Mix({"chat": Chat("a.jsonl"), "text": Text("a.jsonl")}), **options)).load_state_dict(state)
    assert [source["conventions"]["tokenizer"] for source in data.state_dict()["sources"]] == ["file", "file"]
    with pytest.warns(UserWarning, match="other data"):
        (data := module(Chat("a.jsonl"), on_change="restart", **options)).load_state_dict(state)
    assert data.encode(TEXT) == smol.encode(TEXT)


def test_a_template_in_a_file_goes_by_its_text(encoded):
    expected = module(Chat("a.jsonl", chat_template=PLAIN_CHAT), seq_len=80)
    write("t.jinja", PLAIN_CHAT)
    for path in ("t.jinja", Path("t.jinja"), write("t.json", json.dumps({"chat_template": PLAIN_CHAT}))):
        data = module(Chat("a.jsonl", chat_template=path), seq_len=80)
        assert (data.state_dict(), data.hparams) == (expected.state_dict(), expected.hparams)
    assert encoded == ["a.jsonl"]
    with pytest.raises(ResumeError, match="the chat_template is another"):
        edited = Chat("a.jsonl", chat_template=write("t.jinja", "!" + PLAIN_CHAT))
        module(edited, seq_len=80).load_state_dict(expected.state_dict())


@pytest.mark.parametrize("path", ["missing.jinja", ".", "words.txt", "other.json"])
def test_a_path_with_no_template_is_refused(path):
    write("words.txt", "No template.")
    write("other.json", "{}")
    with pytest.raises(ConfigError, match=f"chat_template: .*{path}"):
        Chat("a.jsonl", chat_template=path)
