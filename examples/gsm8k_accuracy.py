"""The share of GSM8K's problems for which a model's last number is exactly the right one.

python examples/gsm8k_accuracy.py test.jsonl [problems] [new_tokens]
"""

import re
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_datamodule import Chat, LMDataModule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def last_number(text):
    return re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:]


def main(path, problems=None, new_tokens=256):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    source = Chat(path, prompt="question", completion="answer", max_documents=problems)
    data = LMDataModule(source, tokenizer=tokenizer, batch_size=16, val_fraction=0)
    are_right = []
    for batch in data.prompt_dataloader("train"):  # with nothing held out, that is the whole file
        references = batch.pop("references")
        ids = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)[:, batch["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(ids, skip_special_tokens=True)
        are_right += [last_number(answer) == last_number(right) for answer, right in zip(answers, references)]
    print(f"{sum(are_right)} of {len(are_right)} are right")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
