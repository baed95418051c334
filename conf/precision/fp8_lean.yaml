# The least memory: an FP8 head, no second copy of the weights, and the MLP recomputed in backward.
defaults: [fp8, _self_]

keep_ends: false
cache_weights: false
recompute_mlp: true
head_chunk: 2048
