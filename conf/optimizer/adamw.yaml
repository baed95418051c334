# precision=fp8 turns it into FP8AdamW. Biases and norm weights get no weight decay.
_target_: torch.optim.AdamW
lr: ${model.lr}
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
