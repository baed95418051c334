# Every key is described in docs/training.md and docs/data.md.
defaults:
  - _self_
  - model: tiny
  - data: auto
  - precision: fp8
  - strategy: single
  - optimizer: adamw
  - logger: wandb
  - recipe: null
  - override hydra/job_logging: stdout

seed: 0
# The same command with the same folder resumes. Job N of a sweep gets the subfolder N.
output_dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}

# Arguments of Lightning's Trainer. Give any other one with a plus: +trainer.profiler=simple
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  max_steps: 100
  max_epochs: null # passes over the training data; the lower limit ends the run
  accumulate_grad_batches: null # null: as many as data.micro_batch_size needs
  gradient_clip_val: 1.0
  val_check_interval: null # in micro-batches; null: validation.every_n_steps decides
  limit_val_batches: null
  log_every_n_steps: 10
  enable_progress_bar: true
  enable_checkpointing: true

# Linear warm-up, then decay to final_lr_ratio times the learning rate.
schedule:
  warmup_steps: 10
  decay: cosine # or linear, or constant
  final_lr_ratio: 0.1

validation:
  every_n_steps: 50 # and always after the last step
  tokens: 32768 # held out of training; at most a tenth of the data; 0: no validation

checkpoint:
  every_n_steps: 500 # and always after the last step, and on SIGTERM
  keep: 2

lora:
  rank: 0 # 0: train every weight
  alpha: 32
  dropout: 0.0
  targets: all-linear # or a list of layer names

export: true # write output_dir/model for from_pretrained

hydra:
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  job:
    name: train
    chdir: false
  # Hydra would write over its copy of the config before a changed setting could be refused.
  output_subdir: null
  callbacks:
    output_check:
      _target_: fp8lightning.app.cli.OutputCheck
