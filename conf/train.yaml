# What `lm-datamodule train` adds to the data. The model's defaults are in lm_datamodule/cli/gpt.py.
trainer:
  max_steps: null  # to the end of data.max_tokens, or else 1200
  devices: 1
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
model: {}
ckpt_path: null
