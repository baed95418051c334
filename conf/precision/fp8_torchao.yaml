defaults: [fp8, _self_]

backend: torchao
