# As finetune, but only LoRA adapters are trained.
defaults: [finetune, _self_]

lora:
  rank: 16
optimizer:
  lr: 3.0e-4
