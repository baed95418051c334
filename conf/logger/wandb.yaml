_target_: lightning.pytorch.loggers.WandbLogger
offline: true # false sends the run to your W&B account
project: fp8lightning
entity: null
name: null # null: the name of output_dir
group: null
tags: []
settings: # of wandb.Settings
  quiet: true
  console: "off" # the progress bar would fill the record
