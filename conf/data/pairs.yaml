_target_: lm_datamodule.LMDataModule
source:
  backend: pairs
  path: null # or give dataset
tokenizer: ???
