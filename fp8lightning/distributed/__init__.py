"""Gradient accumulation, reduction and FP8 gathering on DDP and FSDP2."""
