# Pretrain 125M parameters on 2.6B tokens of data.path or data.name.
defaults:
  - override /model: llama_125m
  - override /precision: fp8
  - override /strategy: ddp

model:
  config:
    vocab_size: null
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 256
  micro_batch_size: 32
trainer:
  devices: 1
  max_steps: 5000
schedule:
  warmup_steps: 200
validation:
  every_n_steps: 500
  tokens: 2000000
