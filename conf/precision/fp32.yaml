_target_: lightning.pytorch.plugins.Precision
