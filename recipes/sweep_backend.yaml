# One job for each back end. Transformer Engine needs its extra and a GPU; without them only its job fails.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: fp8,fp8_torchao,fp8_te
