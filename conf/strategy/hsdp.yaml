# Two replicas, each sharded over half of the ranks. On several nodes, set replicas to their number.
defaults: [fsdp, _self_]

replicas: 2
