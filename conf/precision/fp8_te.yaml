defaults: [fp8, _self_]

backend: transformer_engine
