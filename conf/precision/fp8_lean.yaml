# @package _global_
# The least memory: an FP8 head in small chunks, no second copy of the weights, and activation checkpointing.
defaults: [fp8@precision, _self_]

precision:
  keep_ends: false
  cache_weights: false
  head_chunk: 1536
model:
  recompute: true
