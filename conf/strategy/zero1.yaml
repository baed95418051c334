# Shards optimizer state.
defaults: [fsdp, _self_]

stage: 1
