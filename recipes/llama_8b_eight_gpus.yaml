# Pretrain the blocks of Llama 8B, sharded over eight GPUs.
defaults:
  - override /model: llama_8b
  - override /precision: fp8
  - override /strategy: fsdp

model:
  config:
    vocab_size: null
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 512
  micro_batch_size: 4
trainer:
  devices: 8
  max_steps: 150000
schedule:
  warmup_steps: 2000
validation:
  every_n_steps: 500
  tokens: 2000000
