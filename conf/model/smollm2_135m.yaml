defaults: [pretrained, _self_]

name: HuggingFaceTB/SmolLM2-135M
lr: 1.0e-4
