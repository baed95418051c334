"""An editor and LightningCLI can read every public option from its signature."""

import inspect

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from fp8lightning import FP8Adam, FP8AdamW, FP8DDPStrategy, FP8FSDPStrategy, FP8Monitor

REFUSED = {"ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period", "kwargs"}


def options(cls):
    return inspect.signature(cls).parameters


@pytest.mark.parametrize("cls", [FP8Adam, FP8AdamW, FP8DDPStrategy, FP8FSDPStrategy, FP8Monitor])
def test_every_option_is_named_and_typed(cls):
    for name, option in options(cls).items():
        assert option.annotation is not option.empty, name
        assert option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD) or name == "ddp_kwargs"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FP8Adam, torch.optim.Adam),
        (FP8AdamW, torch.optim.AdamW),
        (FP8DDPStrategy, DDPStrategy),
        (FP8FSDPStrategy, DDPStrategy),
    ],
)
def test_the_base_class_has_no_other_option_or_default(ours, theirs):
    wanted = {name: option.default for name, option in options(theirs).items() if name not in REFUSED}
    assert {name: options(ours)[name].default for name in wanted} == wanted


@pytest.mark.parametrize(("ours", "theirs"), [(FP8Adam, torch.optim.Adam), (FP8AdamW, torch.optim.AdamW)])
def test_the_optimizers_settings_are_torchs(ours, theirs):
    arguments = [torch.zeros(1, requires_grad=True)], 0.5, (0.1, 0.2), 0.3, 0.4, True
    wanted = theirs(*arguments, maximize=True, foreach=False).defaults
    assert wanted.items() <= ours(*arguments, maximize=True, foreach=False).defaults.items()
