"""A plain PyTorch loop that resumes exactly. Stop it and run it again.

python examples/plain_loop.py corpus.txt
"""

import os
import sys

import torch

from lm_datamodule import Chars, LMDataModule

EPOCHS, CHECKPOINT = 2, "plain.ckpt"

data = LMDataModule(Chars(sys.argv[1], alphabet="bytes"), seq_len=64, batch_size=16)
data.setup("fit")
model = torch.nn.Embedding(data.vocab_size, data.vocab_size)  # a bigram model
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
parts = {"model": model, "optimizer": optimizer, "data": data}
if os.path.exists(CHECKPOINT):
    for name, state in torch.load(CHECKPOINT).items():
        parts[name].load_state_dict(state)

loader = data.train_dataloader()
for epoch in range(data.epoch, EPOCHS):
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT + ".tmp")
        os.replace(CHECKPOINT + ".tmp", CHECKPOINT)
        print(f"epoch {epoch}: loss {loss:.4f}")
