"""Counting a training step without a GPU, for `train.py plan`. `step.count_step` is the way in."""
