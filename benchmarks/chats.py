"""From a file of chats to the first packed batch, beside TRL's preparation on all cores."""

import os
import shutil
from functools import partial

from benchmarks.encoding import SMOL, first_batch
from benchmarks.measure import compare, fresh, timed
from lm_datamodule import Chat


def with_ours(path, cache):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    return first_batch(Chat(path, pack=True), cache, True, tokenizer=tokenizer, batch_format="hf")


def with_trl(path, cache):
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    shutil.rmtree(cache, ignore_errors=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = {"packing": True, "assistant_only_loss": True, "max_length": 1024, "dataset_num_proc": os.cpu_count()}
    config = SFTConfig(str(cache), use_cpu=True, bf16=False, report_to=[], **options)

    def prepare():
        rows = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
        next(iter(SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).get_train_dataloader()))

    return timed(prepare)


def run(corpora, runs):
    def talks(turns):
        messages = [
            {"role": role, "content": pair[key]}
            for pair in corpora.cut_pairs()
            for role, key in (("user", "question"), ("assistant", "answer"))
        ]
        messages += messages[: len(messages) // 3]  # which makes 100 MB
        return ({"messages": messages[at : at + 2 * turns]} for at in range(0, len(messages), 2 * turns))

    for turns in (2, 8):
        path = corpora.rows(f"chats-{turns}.jsonl", partial(talks, turns))
        corpora.warm(path)
        contenders = {"lm_datamodule": with_ours, "TRL": with_trl}
        contenders = {
            name: partial(fresh, own, path, corpora.folder / "cold-cache") for name, own in contenders.items()
        }
        title = f"{path.stat().st_size / 1e6:.0f} MB of chats of {turns} turns to a first packed batch"
        compare(title, "seconds", contenders, min(runs, 3))
