# Pretrain 1B parameters on 21B tokens of data.path or data.name.
defaults:
  - override /model: llama_1b
  - override /precision: fp8
  - override /strategy: fsdp

model:
  config:
    vocab_size: null
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 256
  micro_batch_size: 8
trainer:
  devices: 1
  max_steps: 40000
schedule:
  warmup_steps: 1000
validation:
  every_n_steps: 500
  tokens: 2000000
