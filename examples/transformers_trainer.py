"""Fine-tune with transformers' Trainer, packed, with exact resume. Stop it and run it again.

python examples/transformers_trainer.py qa.jsonl [steps]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from lm_datamodule import QA, LMDataModule, TransformersTrainer

MODEL, OUTPUT = "distilbert/distilgpt2", "finetuned"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
data = LMDataModule(QA(sys.argv[1], pack=True), tokenizer=tokenizer, seq_len=256, batch_size=1)
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 100
args = TrainingArguments(OUTPUT, max_steps=steps, save_steps=20, lr_scheduler_type="constant")
trainer = TransformersTrainer(AutoModelForCausalLM.from_pretrained(MODEL), args, data=data)
trainer.train(resume_from_checkpoint=get_last_checkpoint(OUTPUT))
print(f"step {trainer.state.global_step}: validation loss {trainer.evaluate()['eval_loss']:.3f}")
