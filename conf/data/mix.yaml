# Mappings merge, so an example source here could not be overridden away.
_target_: lm_datamodule.LMDataModule
source:
  backend: mix
  sources: {}
