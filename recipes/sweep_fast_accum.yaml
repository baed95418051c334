# One job for each choice of matmuls that accumulate fast.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision.fast_accum: none,forward,all
