# One job for each precision.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: fp32,bf16,fp8,fp8_fast
