_target_: lm_datamodule.LMDataModule
source:
  backend: tokenized
  path: null # or give dataset
