# The arguments of FP8Precision.
_target_: fp8lightning.FP8Precision
backend: native
scaling: tensorwise
exclude: []
keep_ends: true
fast_accum: null # forward, where the scaling scheme has it; or all, or none
fp8_optimizer: true
weight_dtype: auto # bf16 on a GPU, fp32 on a CPU
compute_dtype: auto # bf16 on a GPU, off on a CPU
fp8_eval: false
cache_weights: true # safe here, as nothing but the optimizer writes to a weight
grad_format: null # the scheme's own; or e5m2, or e4m3
fuse: true
recompute_mlp: false
head_chunk: 4096
