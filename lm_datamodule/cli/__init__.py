"""The lm-datamodule command."""
