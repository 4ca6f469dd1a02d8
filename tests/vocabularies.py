"""A tokenizer of each kind, and the token that ends a text in it."""

import functools
import json

import tokenizers
from huggingface_hub import hf_hub_download

from tests.support import PROSE, SMOL

ENDS = {"gpt2": "<|endoftext|>", "smol": "<|endoftext|>", "llama": "</s>", "t5": "</s>", "bert": "[SEP]"}
REPOS = {"gpt2": "openai-community/gpt2", "smol": SMOL, "t5": "google-t5/t5-small"}
REPOS["bert"] = "google-bert/bert-base-uncased"


@functools.cache
def load(name):
    if name != "llama":
        return tokenizers.Tokenizer.from_file(hf_hub_download(REPOS[name], "tokenizer.json"))
    # Llama 2's recipe: no pre-tokenizer, a space before the text, and byte tokens for what has no piece.
    learnt = tokenizers.Tokenizer(tokenizers.models.BPE())
    learnt.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    first = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learnt.train_from_iterator(PROSE.split(), tokenizers.trainers.BpeTrainer(vocab_size=3000, special_tokens=first))
    spec = json.loads(learnt.to_str())
    spec["added_tokens"], spec["pre_tokenizer"], spec["model"]["byte_fallback"] = spec["added_tokens"][:2], None, True
    llama, normalizers = tokenizers.Tokenizer.from_str(json.dumps(spec)), tokenizers.normalizers
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    llama.decoder = tokenizers.decoders.ByteFallback()
    llama.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return llama
