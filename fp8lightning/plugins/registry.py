"""The names by which `Trainer(strategy=...)` finds the strategies."""

from lightning.pytorch.strategies import StrategyRegistry

from fp8lightning.plugins.ddp import FP8DDPStrategy
from fp8lightning.plugins.fsdp import FP8FSDPStrategy


def register_strategies() -> None:
    """Register "fp8_ddp" and "fp8_fsdp". Importing any plugin does it."""
    for strategy in (FP8DDPStrategy, FP8FSDPStrategy):
        summary = (strategy.__doc__ or "").partition("\n")[0]
        StrategyRegistry.register(strategy.strategy_name, strategy, description=summary, override=True)
