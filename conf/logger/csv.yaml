_target_: lightning.pytorch.loggers.CSVLogger
name: csv
flush_logs_every_n_steps: 1
