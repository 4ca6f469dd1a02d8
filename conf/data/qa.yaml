_target_: lm_datamodule.LMDataModule
source:
  backend: qa
  path: null # or give dataset
