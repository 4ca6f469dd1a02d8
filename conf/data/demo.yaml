# With no path, the command line fills in Python's own reference manual.
_target_: lm_datamodule.LMDataModule
source:
  backend: chars
  alphabet: corpus
seq_len: 64
batch_size: 32
val_fraction: 0.05
