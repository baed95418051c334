# model=NAME and model=FOLDER are short for model=pretrained model.name=...
name: ???
lr: 2.0e-5 # the default of optimizer.lr
recompute: false # recompute every block in backward
meta_init: false
config: {} # changes to the model's Hugging Face config
