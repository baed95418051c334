import warnings

import pytest
import torch

from fp8lightning import FP8Adam, FP8AdamW
from fp8lightning.optim import twin
from fp8lightning.optim.conversion import make_fp8, why_not_fp8
from fp8lightning.optim.master import keep_fp32_copies
from tests.optim.helpers import assert_same_bits, copy_of, parameter, relative_error, snapshot, take_steps


@pytest.mark.parametrize(("plain", "fp8_class"), [(torch.optim.Adam, FP8Adam), (torch.optim.AdamW, FP8AdamW)])
@pytest.mark.parametrize("had_copies", [False, True])
def test_keeps_schedulers_and_hooks(plain, fp8_class, had_copies):
    weight = parameter(64, 128, dtype=torch.bfloat16)
    converted, direct = plain([weight], weight_decay=0.1), fp8_class([copy_of(weight)], weight_decay=0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (converted, direct)]
    calls = []
    converted.register_step_post_hook(lambda *_: calls.append(1))
    if had_copies:
        keep_fp32_copies(converted)
    assert make_fp8(converted) and make_fp8(converted) and type(converted) is fp8_class
    with warnings.catch_warnings(action="error"):
        for step in range(3):
            for scheduler in schedulers:
                take_steps(scheduler.optimizer, [step])
                scheduler.step()
    converted.load_state_dict(converted.state_dict())
    assert_same_bits(snapshot(converted), snapshot(direct))
    assert len(calls) == 3 and converted.param_groups[0]["lr"] == 1e-3 / 8


def test_converts_the_progress_so_far():
    start = parameter(64, 128)
    converted, plain = torch.optim.AdamW([a := copy_of(start)]), torch.optim.AdamW([b := copy_of(start)])
    take_steps(converted, range(10))
    make_fp8(converted)
    assert set(converted.state[a]) == {"step", "momentum", "rms", "scales"}
    take_steps(converted, range(10, 20))
    take_steps(plain, range(20))
    assert relative_error(a - start, b - start) < 0.03


class Subclass(torch.optim.AdamW):
    pass


def with_own_step():
    optimizer = torch.optim.Adam([parameter(4)])
    optimizer.step = print
    return optimizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.optim.SGD([parameter(4)]), "not a plain"),
        (lambda: Subclass([parameter(4)]), "not a plain"),
        (lambda: torch.optim.Adam([parameter(4, dtype=torch.float64)]), "float64"),
        (lambda: torch.optim.Adam([parameter(4)], differentiable=True), "differentiable"),
        (with_own_step, "replaced"),
    ],
)
def test_leaves_others_alone(make, reason):
    optimizer = make()
    kind, attributes = type(optimizer), dict(vars(optimizer))
    assert not make_fp8(optimizer)
    assert reason in why_not_fp8(optimizer)
    assert type(optimizer) is kind and vars(optimizer) == attributes


def test_the_import_path_of_earlier_releases_works():
    assert (twin.make_fp8, twin.why_not_fp8) == (make_fp8, why_not_fp8)
