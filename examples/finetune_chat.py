"""Fine-tune SmolLM2 on conversations, packed, with loss on the replies only.

python examples/finetune_chat.py chat.jsonl [steps] [seq_len]
"""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_datamodule import Chat, LMDataModule, target_losses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FineTune(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()

    def training_step(self, batch):
        loss = target_losses(self.model, batch).sum() / batch["loss_divisor"]  # exact on any ranks and accumulation
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        loss = target_losses(self.model, batch).sum() / batch["loss_divisor"]
        self.log("val_loss", loss, batch_size=batch["num_targets"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main(path, steps=100, seq_len=1024):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    data = LMDataModule(Chat(path, pack=True), tokenizer=tokenizer, seq_len=seq_len, batch_size=1)
    model, trainer = (
        FineTune(),
        Trainer(max_steps=steps, logger=False, enable_checkpointing=False, num_sanity_val_steps=0),
    )
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    print(
        f"validation loss: {before:.3f} before, {trainer.validate(model, data, verbose=False)[0]['val_loss']:.3f} after"
    )
    if trainer.is_global_zero:
        model.model.save_pretrained("finetuned")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
