"""A plain PyTorch loop that accumulates gradients and resumes exactly. Stop it and run it again.

python examples/plain_loop.py corpus.txt
"""

import itertools
import os
import sys

import torch
from torch.nn.functional import cross_entropy

from lm_datamodule import Chars, LMDataModule

EPOCHS, ACCUMULATE, CHECKPOINT = 2, 2, "plain.ckpt"

data = LMDataModule(Chars(sys.argv[1], alphabet="bytes"), seq_len=64, batch_size=8)
data.setup("fit", accumulate=ACCUMULATE)
model = torch.nn.Embedding(data.vocab_size, data.vocab_size)  # a bigram model
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
parts = {"model": model, "optimizer": optimizer, "data": data}
if os.path.exists(CHECKPOINT):
    for name, state in torch.load(CHECKPOINT).items():
        parts[name].load_state_dict(state)

loader = data.train_dataloader()
for epoch in range(data.epoch, EPOCHS):
    batches = iter(loader)
    while step := list(itertools.islice(batches, ACCUMULATE)):  # an epoch's last step may be short
        optimizer.zero_grad()
        loss = 0.0
        for batch in step:
            logits = model(batch["input_ids"]).flatten(0, 1)
            share = cross_entropy(logits, batch["targets"].flatten(), reduction="sum") / batch["loss_divisor"]
            (share / ACCUMULATE).backward()
            loss += share.item() / ACCUMULATE
        optimizer.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT + ".tmp")
        os.replace(CHECKPOINT + ".tmp", CHECKPOINT)
        print(f"epoch {epoch}: loss {loss:.4f}")
