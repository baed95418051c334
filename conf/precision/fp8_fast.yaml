# The most speed: the output layer runs in FP8 too.
defaults: [fp8, _self_]

keep_ends: false
