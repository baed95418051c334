# On one device the strategy wraps nothing. With trainer.devices above 1 this is ddp.
defaults: [ddp, _self_]
