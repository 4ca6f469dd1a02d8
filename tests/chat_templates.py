"""The real chat templates that trl ships, each with a byte-level tokenizer that has its control tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_CONTROL = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|assistant|user|system)>|<(?:start|end)_of_\w+>"
)
_BUILT = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]  # some templates join these from a role's name

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Looks up the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Which one."}},
                "required": ["city"],
            },
        },
    }
]


def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


@functools.cache
def tokenizer_for(name, special=True):
    """Without `special`, its control tokens are ordinary added tokens, as some of DeepSeek's and Qwen's are."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    controls = sorted({*_CONTROL.findall(source(name)), *_BUILT})
    (backend.add_special_tokens if special else backend.add_tokens)(controls)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source(name)
    )


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(city, number=1, **more):
    function = {"name": "weather", "arguments": {"city": city}}
    return reply("", tool_calls=[{"id": f"call0000{number}", "type": "function", "function": function}], **more)


def result(content, number=1):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": content}
