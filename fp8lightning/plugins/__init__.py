"""Lightning plugins: precision, strategies and callbacks."""

from fp8lightning.plugins.registry import register_strategies

register_strategies()
