# One job for each ZeRO stage, on two devices.
trainer:
  devices: 2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      strategy: ddp,zero1,zero2,fsdp
