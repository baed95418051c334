# Pretrain the blocks of Llama 8B on one 80 GB GPU.
defaults:
  - override /model: llama_8b
  - override /precision: fp8_fast
  - override /strategy: single

model:
  config:
    vocab_size: null
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 512
  micro_batch_size: 2
trainer:
  devices: 1
  max_steps: 150000
schedule:
  warmup_steps: 2000
validation:
  every_n_steps: 500
  tokens: 2000000
precision:
  cache_weights: false
strategy:
  accumulate_dtype: bf16
