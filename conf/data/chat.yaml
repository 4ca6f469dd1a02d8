_target_: lm_datamodule.LMDataModule
source:
  backend: chat
  path: null # or give dataset
tokenizer: ???
