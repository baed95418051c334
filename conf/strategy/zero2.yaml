# Shards optimizer state and gradients.
defaults: [fsdp, _self_]

stage: 2
