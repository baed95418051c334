# The arguments of FP8FSDPStrategy. Stage 3 shards optimizer state, gradients and weights.
_target_: fp8lightning.FP8FSDPStrategy
stage: 3
replicas: 1
offload: false
fp8_gather: true # safe here, as only the FP8 matmuls read those weights
accumulate_dtype: fp32
reduce_dtype: fp32
