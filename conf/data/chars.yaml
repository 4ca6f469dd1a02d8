_target_: lm_datamodule.LMDataModule
source:
  backend: chars
  path: ???
