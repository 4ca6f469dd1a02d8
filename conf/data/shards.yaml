_target_: lm_datamodule.LMDataModule
source:
  backend: shards
  path: ???
