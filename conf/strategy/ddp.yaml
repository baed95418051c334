# The arguments of FP8DDPStrategy.
_target_: fp8lightning.FP8DDPStrategy
accumulate_dtype: fp32
reduce_dtype: fp32
