_target_: lm_datamodule.LMDataModule
source:
  backend: text
  path: null # or give dataset
