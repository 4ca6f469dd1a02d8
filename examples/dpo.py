"""Train SmolLM2 on preference pairs with DPO. Each prompt runs through the model once.

python examples/dpo.py pairs.jsonl [steps] [seq_len]
"""

import copy
import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_datamodule import LMDataModule, Pairs, pair_sums, target_losses

MODEL, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1


def preference(model, batch):
    """For each pair: the log-probability of its chosen reply, less that of its rejected one."""
    chosen, rejected = pair_sums(-target_losses(model, batch), batch)
    return chosen - rejected


class DPO(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
        self.reference = copy.deepcopy(self.model).requires_grad_(False)

    def training_step(self, batch):
        margins = preference(self.model, batch) - preference(self.reference, batch)
        return -logsigmoid(BETA * margins).sum() / batch["loss_divisor"]  # which counts the step's pairs

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=batch["num_pairs"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=5e-6)


def main(path, steps=100, seq_len=2048):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    data = LMDataModule(Pairs(path, pack=True, share_prefixes=True), tokenizer=tokenizer, seq_len=seq_len, batch_size=1)
    model, trainer = DPO(), Trainer(max_steps=steps, logger=False, enable_checkpointing=False, num_sanity_val_steps=0)
    trainer.fit(model, data)
    print(f"validation loss: {trainer.validate(model, data, verbose=False)[0]['val_loss']:.3f}, from 0.693")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
