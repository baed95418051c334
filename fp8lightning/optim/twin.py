"""The path by which releases before 0.3.0 documented `fp8lightning.optim.conversion`."""

from fp8lightning.optim.conversion import make_fp8, why_not_fp8

__all__ = ["make_fp8", "why_not_fp8"]
