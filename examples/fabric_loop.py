"""Lightning Fabric, on any number of devices, with exact resume. Stop it and run it again.

python examples/fabric_loop.py corpus.txt [devices]
"""

import os
import sys

import torch
from lightning.fabric import Fabric
from torch.nn.functional import cross_entropy

from lm_datamodule import Chars, LMDataModule

EPOCHS, CHECKPOINT = 2, "fabric.ckpt"

fabric = Fabric(devices=int(sys.argv[2]) if len(sys.argv) > 2 else 1)
fabric.launch()
data = LMDataModule(Chars(sys.argv[1], alphabet="bytes"), seq_len=64, batch_size=16 // fabric.world_size)
data.setup("fit", rank=fabric.global_rank, world_size=fabric.world_size)
bigrams = torch.nn.Embedding(data.vocab_size, data.vocab_size)
model, optimizer = fabric.setup(bigrams, torch.optim.Adam(bigrams.parameters(), lr=0.1))
parts = {"model": model, "optimizer": optimizer, "data": data}
if os.path.exists(CHECKPOINT):
    fabric.load(CHECKPOINT, parts)

loader = data.train_dataloader()  # it is already divided between the ranks, so it skips fabric.setup_dataloaders
for epoch in range(data.epoch, EPOCHS):
    for batch in map(fabric.to_device, loader):
        logits = model(batch["input_ids"]).flatten(0, 1)
        loss = cross_entropy(logits, batch["targets"].flatten(), reduction="sum") / batch["loss_divisor"]
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        fabric.save(CHECKPOINT, parts)
        fabric.print(f"epoch {epoch}: loss {fabric.all_reduce(loss.detach()):.4f}")
