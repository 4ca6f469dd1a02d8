"""From a file of chats, pairs or QA to the first packed batch, beside TRL's preparation on all cores."""

import os
import shutil
from functools import partial
from pathlib import Path

from benchmarks.encoding import SMOL, first_batch
from benchmarks.measure import fresh, report, timed
from lm_datamodule import QA, Chat, Pairs


def with_ours(source, cache):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    return first_batch(source, cache, True, tokenizer=tokenizer, batch_format="hf")


def with_trl(source, cache):
    """It does not pack pairs, which spares it some work."""
    import datasets
    import transformers
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    shutil.rmtree(cache, ignore_errors=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, reference = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)) for _ in "ab"
    )
    options = {"max_length": 1024, "dataset_num_proc": os.cpu_count(), "use_cpu": True, "bf16": False, "report_to": []}
    if isinstance(source, Pairs):
        trainer = partial(DPOTrainer, model, reference, DPOConfig(str(cache), **options))
    else:
        config = SFTConfig(str(cache), packing=True, assistant_only_loss=isinstance(source, Chat), **options)
        trainer = partial(SFTTrainer, model, config)

    def prepare():
        rows = datasets.Dataset.from_json(source.path, cache_dir=str(cache))
        next(iter(trainer(train_dataset=rows, processing_class=tokenizer).get_train_dataloader()))

    return timed(prepare)


def run(corpora, runs):
    def turn(role, content):
        return {"role": role, "content": content}

    def talks(turns):
        messages = [own for pair in corpora.cut_pairs() for own in map(turn, ("user", "assistant"), pair.values())]
        messages += messages[: len(messages) // 3]  # which makes 100 MB
        return ({"messages": messages[at : at + 2 * turns]} for at in range(0, len(messages), 2 * turns))

    def preferences():
        pairs = list(corpora.cut_pairs())
        for one, other in zip(pairs[::2], pairs[1::2]):
            sides = {"chosen": [turn("assistant", one["answer"])], "rejected": [turn("assistant", other["answer"])]}
            yield {"prompt": [turn("user", one["question"])], **sides}

    def completions():
        return ({"prompt": pair["question"] + "\n", "completion": pair["answer"]} for pair in corpora.cut_pairs())

    sources = {
        f"chats of {turns} turns": Chat(corpora.rows(f"chats-{turns}.jsonl", partial(talks, turns)), pack=True)
        for turns in (2, 8)
    }
    sources["pairs"] = Pairs(corpora.rows("preferences.jsonl", preferences), pack=True)
    sources["QA"] = QA(
        corpora.rows("completions.jsonl", completions), template="{prompt}", answer="completion", pack=True
    )
    for name, source in sources.items():
        corpora.warm(path := Path(source.path))
        cache = corpora.folder / "cold-cache"
        seconds = {"lm_datamodule": [fresh(with_ours, source, cache) for _ in range(min(runs, 3))]}
        seconds["TRL, one run"] = [fresh(with_trl, source, cache)]
        report(f"{path.stat().st_size / 1e6:.0f} MB of {name} to a first packed batch", "seconds", seconds)
