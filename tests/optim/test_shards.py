"""DTensor parameters on real gloo ranks, against one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fp8lightning import FP8AdamW
from fp8lightning.optim.conversion import make_fp8
from fp8lightning.optim.master import keep_fp32_copies
from tests.distributed.ranks import on_ranks
from tests.optim.helpers import assert_same_bits, bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Uneven shards, empty ones, and ones that would be too small for FP8 state on their own.
SHAPES = [(67, 65), (1, 4200), (5, 3, 300), (7,), (1,)]


def build(mesh_shape, kind=FP8AdamW, **options):
    """An optimizer, and a function that takes steps with it. `mesh_shape` None means one process."""
    mesh = mesh_shape and init_device_mesh("cpu", mesh_shape)

    def tensors(seed):
        torch.manual_seed(seed)
        wholes = [torch.randn(shape).bfloat16() for shape in SHAPES]
        if not mesh:
            return wholes
        return [distribute_tensor(whole, mesh, [Replicate(), Shard(0)][-mesh.ndim :]) for whole in wholes]

    def take_steps(steps):
        for step in steps:
            for param, grad in zip(params, tensors(step), strict=True):
                param.grad = grad
            optimizer.step()

    params = [torch.nn.Parameter(tensor) for tensor in tensors(99)]
    optimizer = kind(params, lr=0.01, **options)
    keep_fp32_copies(optimizer)
    return optimizer, take_steps


def checkpoint(optimizer):
    weights = {str(index): param.detach() for index, param in enumerate(optimizer.param_groups[0]["params"])}
    return {"weights": weights, "optimizer": optimizer.state_dict()}


def train(mesh_shape, load, steps, save, options):
    optimizer, take_steps = build(mesh_shape, **options)
    if load:
        optimizer.init_state()
        dcp.load(saved := checkpoint(optimizer), checkpoint_id=load)
        optimizer.load_state_dict(saved["optimizer"])
    take_steps(steps)
    dcp.save(checkpoint(optimizer), checkpoint_id=save)


def assert_holds(folder, optimizer, blank):
    """The checkpoint has the keys, shapes and bits of an optimizer that was never sharded."""

    def tensors(saved):
        named = {("weight", index): weight for index, weight in saved["weights"].items()}
        for index, state in saved["optimizer"]["state"].items():
            named |= {(key, index): value for key, value in state.items()}
        return {key: bits(value) for key, value in named.items()}

    dcp.load(saved := checkpoint(blank), checkpoint_id=folder, no_dist=True)
    assert_same_bits(tensors(saved), tensors(checkpoint(optimizer)))


def hybrid_with_offload(load, save):
    train((2, 2), load, range(2, 4), save, {"amsgrad": True, "offload": True})


def test_any_sharding_and_resharding_gives_the_same_bits(tmp_path):
    on_ranks(3, train, (3,), None, range(2), tmp_path / "a", {"amsgrad": True})
    on_ranks(4, hybrid_with_offload, tmp_path / "a", tmp_path / "b")
    (whole, take_steps), (blank, _) = build(None, amsgrad=True), build(None, amsgrad=True)
    take_steps(range(4))
    blank.init_state()
    assert_holds(tmp_path / "b", whole, blank)


def continue_from_whole_torch_state(mesh_shape):
    theirs, take_steps = build(None, torch.optim.AdamW)
    take_steps(range(2))
    ours, take_steps = build(mesh_shape)
    ours.load_state_dict(theirs.state_dict())
    take_steps(range(2, 4))
    return ours


def on_two_ranks(folder):
    dcp.save(checkpoint(continue_from_whole_torch_state((2,))), checkpoint_id=folder / "converted")
    train((2,), None, range(3), folder / "copies", {"kind": torch.optim.SGD, "momentum": 0.9})

    by_columns = distribute_tensor(torch.ones(64, 128), init_device_mesh("cpu", (2,)), [Shard(1)])
    assert not make_fp8(torch.optim.AdamW([by_columns.requires_grad_()]))
    with pytest.raises(ValueError, match=r"Shard\(0\)"):
        FP8AdamW([by_columns]).init_state()


def test_whole_torch_state_and_fp32_copies_on_shards(tmp_path):
    on_ranks(2, on_two_ranks, tmp_path)
    blank, _ = build(None)
    blank.init_state()
    assert_holds(tmp_path / "converted", continue_from_whole_torch_state(None), blank)

    (whole, take_steps), (blank, fill) = (build(None, torch.optim.SGD, momentum=0.9) for _ in range(2))
    take_steps(range(3))
    fill(range(1))
    assert_holds(tmp_path / "copies", whole, blank)
