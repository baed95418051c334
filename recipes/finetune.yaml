# Fine-tune every weight on the chats in data.path or data.name. model=NAME picks another model.
defaults:
  - override /model: smollm2_135m
  - override /data: chat

data:
  seq_len: 1024
  batch_size: 32
  micro_batch_size: 8
trainer:
  max_steps: null
  max_epochs: 2
optimizer:
  weight_decay: 0.0
