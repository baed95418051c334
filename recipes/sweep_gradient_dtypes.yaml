# One job for each pair of dtypes that gradients are summed and sent in, on two devices.
defaults:
  - override /strategy: zero2

trainer:
  devices: 2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy.accumulate_dtype: fp32,bf16
      strategy.reduce_dtype: fp32,bf16,fp16,fp8
