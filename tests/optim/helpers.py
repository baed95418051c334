import torch

from fp8lightning.ops.adam_format import join_weight


def parameter(*shape, dtype=torch.float32):
    return torch.nn.Parameter(torch.randn(shape).to(dtype))


def copy_of(param, dtype=None):
    return torch.nn.Parameter(param.detach().to(dtype or param.dtype, copy=True))


def take_steps(optimizer, steps):
    """Each step's gradients follow from its number alone, and are exact in every dtype."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = (
                    torch.randn(param.shape, generator=generator).mul(16).round().to(param.dtype) / 16
                )
        optimizer.step()


def precise(optimizer, param):
    """The weight with the bits that the optimizer keeps for it."""
    low_bits = optimizer.state[param].get("low_bits")
    return param.detach() if low_bits is None else join_weight(param.detach(), low_bits)


def bits(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8)


def snapshot(optimizer):
    """The bits of every weight and state tensor."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [
        {key: bits(value.contiguous()).clone() for key, value in {"weight": p, **optimizer.state[p]}.items()}
        for p in params
    ]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
