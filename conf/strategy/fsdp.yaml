# The arguments of FP8FSDPStrategy. Stage 3 shards optimizer state, gradients and weights.
_target_: fp8lightning.FP8FSDPStrategy
stage: 3
replicas: 1
offload: false
accumulate_dtype: fp32
reduce_dtype: fp32
