"""Adam on FP8 state, and full-precision updates for 16-bit weights."""
