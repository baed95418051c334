"""The libraries still have the private names that we use, and private_names.py lists them all."""

import ast
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from packaging.requirements import Requirement
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig

from tests.private_names import PRIVATE_NAMES

ROOT = Path(__file__).parents[1]
SOURCES = {path: path.read_text() for path in (ROOT / "fp8lightning").rglob("*.py")}
LISTED = {name for names in PRIVATE_NAMES.values() for name in names}
DOCUMENTED = {"_asdict", "_exit", "_fields", "_replace"}  # public in Python, despite the underscore


@pytest.fixture(scope="module")
def instances():
    """The owners whose attributes are set at run time."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        sharded(torch.ones(2))
        sharded.reshard()
    finally:
        dist.destroy_process_group()
    state = sharded._get_fsdp_state()
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.step()
    trainer = Trainer(accelerator="cpu", logger=False)
    return {
        "lightning.DDPStrategy()": DDPStrategy(),
        "lightning.LightningModule()": LightningModule(),
        "lightning.Trainer()": trainer,
        "lightning.TrainingEpochLoop()": trainer.fit_loop.epoch_loop,
        "torch.DTensor()": sharded.weight,
        "torch.FSDPModule()": sharded,
        "torch.FSDPParam()": state._fsdp_param_group.fsdp_params[0],
        "torch.FSDPParamGroup()": state._fsdp_param_group,
        "torch.FSDPState()": state,
        "torch.Module()": torch.nn.Module(),
        "torch.ScheduledOptimizer()": optimizer,
        "torch.ScheduledOptimizer.step()": optimizer.step,
        "torch.UntypedStorage()": torch.UntypedStorage(),
        "transformers.PreTrainedConfig()": LlamaConfig(),
    }


def resolve(path):
    parent, _, name = path.rpartition(".")
    if parent and hasattr(owner := resolve(parent), name):
        return getattr(owner, name)
    return import_module(path)


@pytest.mark.parametrize("owner", PRIVATE_NAMES)
def test_each_listed_name_exists(owner, instances):
    for name in PRIVATE_NAMES[owner]:
        if owner.endswith("()"):
            getattr(instances[owner], name)
        else:
            resolve(f"{owner}.{name}")


def test_each_listed_library_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    bounded = {r.name for r in requirements if any(bound.operator == "<" for bound in r.specifier)}
    assert {owner.partition(".")[0] for owner in PRIVATE_NAMES} <= bounded


def names_in(source):
    """The names that the source reaches for, and those that it defines itself."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name, decorator_list=decorators):
                (used if "override" in map(ast.unparse, decorators) else defined).add(name)
            case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.alias(name=path) | ast.ImportFrom(module=path):
                used.update(path.split("."))
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)
    return used, defined


def test_the_search_finds_each_kind_of_use():
    used, defined = names_in(
        "from a._module import _function\n"
        "class _Ours(Theirs):\n"
        "    @override\n"
        "    def _hook(self): self._mine = self._inherited, getattr(x, '_by_name'); x._written = 1\n"
    )
    assert {"_module", "_function", "_hook", "_inherited", "_by_name", "_written"} <= used - defined
    assert defined == {"_Ours", "_mine"}


def test_every_private_name_in_the_source_is_listed():
    found = {path.relative_to(ROOT).as_posix(): names_in(source) for path, source in SOURCES.items()}
    known = LISTED.union(DOCUMENTED, *(defined for _, defined in found.values()))
    missing = {
        name: file
        for file, (used, _) in found.items()
        for name in used - known
        if re.match(r"_(?!_|fp8_)\w", name)  # what we attach to a user's objects starts with _fp8_
    }
    assert not missing, "Find a public way, or add these to tests/private_names.py"


def test_every_listed_name_is_still_in_the_source():
    assert not LISTED - {word for source in SOURCES.values() for word in re.findall(r"\w+", source)}
