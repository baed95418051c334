# Lightning's bf16-mixed: fp32 weights and optimizer state, bf16 matmuls.
_target_: lightning.pytorch.plugins.MixedPrecision
precision: bf16-mixed
device: auto
