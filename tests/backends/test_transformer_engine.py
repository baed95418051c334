"""Transformer Engine cannot be imported without CUDA, so its source stands in for it.

`make test` unpacks that source into the environment. Its recipes and its `autocast` run as they are;
`te.Linear` keeps its real signatures, but multiplies in high precision. The GPU tests use the real thing.
"""

import ast
import copy
import importlib.util
import inspect
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8lightning import FP8Precision, convert
from fp8lightning.backends.base import Backend
from fp8lightning.ops.fp8 import E4M3, E5M2
from fp8lightning.plugins.cast_health import ROLES
from tests.models import (
    Task,
    casts_seen,
    causal_lm,
    error,
    gradients,
    loader,
    mlp,
    padded_batch,
    regression_batches,
    trainer,
)

SOURCE = Path(sys.prefix, "te-source", "transformer_engine")
BACKEND = "fp8lightning.backends.transformer_engine"
SCHEMES = ["current", "delayed", "block", "mxfp8"]


def definitions(path):
    return {node.name: node for node in ast.parse((SOURCE / path).read_text()).body if hasattr(node, "name")}


def signature(function):
    """Of a function in the source, without evaluating its annotations or defaults."""
    first_default = len(function.args.args) - len(function.args.defaults)
    empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        inspect.Parameter(arg.arg, kind, default=empty if index < first_default else None)
        for index, arg in enumerate(function.args.args)
    )


@pytest.fixture
def te(monkeypatch):
    if not SOURCE.exists():
        pytest.skip("needs Transformer Engine's source, which `make test` unpacks")
    spec = importlib.util.spec_from_file_location("te_recipe", SOURCE / "common/recipe/__init__.py")
    recipe = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "te_recipe", recipe)
    spec.loader.exec_module(recipe)

    te = types.ModuleType("transformer_engine.pytorch")
    te.__dict__.update(vars(recipe) | {"torch": torch, "calls": [], "updates": [], "__name__": te.__name__})
    te.firsts = []
    quantization = (SOURCE / "pytorch/quantization.py").read_text()
    wanted = [n for n in ast.parse(quantization).body if isinstance(n, ast.ClassDef | ast.FunctionDef)]
    wanted = [n for n in wanted if n.name.startswith(("FP8GlobalState", "autocast", "is_"))]
    exec("from __future__ import annotations\nfrom dataclasses import dataclass, field\n", vars(te))
    monkeypatch.setitem(sys.modules, te.__name__, te)
    exec("from __future__ import annotations\n" + "\n".join(map(ast.unparse, wanted)), vars(te))
    te.check_recipe_support = lambda recipe: None
    te.check_fp8_support = te.check_fp8_block_scaling_support = lambda: (True, "")
    te.check_mxfp8_support = lambda: (False, "Device compute capability 10.0 or higher required.")
    manager = te.FP8GlobalStateManager
    manager.quantization_state.global_amax_buffer["a delayed layer"] = []
    manager.reduce_and_update_fp8_tensors = lambda forward: te.updates.append(len(te.calls))

    methods = {node.name: node for node in definitions("pytorch/module/linear.py")["Linear"].body[1:]
               if isinstance(node, ast.FunctionDef)}  # fmt: skip

    class Linear(nn.Module):
        def __init__(self, *args, **kwargs):
            super().__init__()
            given = signature(methods["__init__"]).bind(self, *args, **kwargs).arguments
            shape = given["out_features"], given["in_features"]
            self.weight = nn.Parameter(torch.empty(shape, device=given["device"]))
            self.shape = shape
            scales = {"scaling_fwd": [256.0, 1024.0, 1.0], "scaling_bwd": [4.0, 1.0]}
            self.fp8_meta = {key: types.SimpleNamespace(scale=torch.tensor(scales[key])) for key in scales}

        def forward(self, *args, **kwargs):
            x = signature(methods["forward"]).bind(self, *args, **kwargs).arguments["inp"]
            assert manager.is_fp8_enabled() and self.weight.shape == self.shape
            assert all(size % 32 == 0 for size in (*x.shape, *self.shape))
            te.calls.append(manager.get_fp8_recipe())
            te.firsts.append(manager.is_first_fp8_module())  # whose backward pass updates the amaxes
            return x @ self.weight.t()

    te.Linear = Linear
    exported = (SOURCE / "pytorch/__init__.py").read_text()
    used = ["Linear", "autocast", "is_fp8_available", "is_mxfp8_available", "is_fp8_block_scaling_available"]
    assert all(f"import {name}\n" in exported for name in used)
    package = types.SimpleNamespace(pytorch=te)
    monkeypatch.setitem(sys.modules, "transformer_engine", package)
    monkeypatch.setitem(sys.modules, "transformer_engine.common", types.SimpleNamespace(recipe=recipe))
    sys.modules.pop(BACKEND, None)
    backend = importlib.import_module(BACKEND).TransformerEngineBackend
    te.check_device = backend.check_device
    backend.check_device = Backend.check_device  # the stand-in runs on a CPU
    yield te
    del sys.modules[BACKEND]


def test_without_the_library_the_error_names_the_extra_and_the_other_back_ends(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    monkeypatch.delitem(sys.modules, BACKEND, raising=False)
    with pytest.raises(ImportError, match=r"\[transformer-engine\].*'native' or 'torchao'"):
        FP8Precision("transformer_engine")


@pytest.mark.parametrize("scaling", SCHEMES)
def test_ties_frozen_weights_keys_and_ragged_sizes(scaling, te):
    plain, batch = causal_lm(tie_word_embeddings=True), padded_batch()
    plain.model.layers[0].mlp.requires_grad_(False)
    model = copy.deepcopy(plain)
    conversion = convert(model, backend="transformer_engine", scaling=scaling, keep_ends=False)
    with conversion.forward_context():
        loss = model(**batch).loss
    with conversion.backward_context():
        loss.backward()
    plain(**batch).loss.backward()
    assert len(te.calls) == 15 and error(gradients(model), gradients(plain)) < 1e-5
    assert model.lm_head.weight is model.model.embed_tokens.weight
    plain.load_state_dict(copy.deepcopy(model).state_dict(), strict=True)


@pytest.mark.parametrize("automatic", [True, False])
def test_recomputation_is_in_fp8_and_delayed_scales_move_only_after_the_backward_pass(automatic, te):
    class Recomputing(Task):
        def training_step(self, batch, index):
            loss = checkpoint(self.loss, batch, use_reentrant=False)
            if automatic:
                return loss
            self.manual_backward(loss)

    task = Recomputing(mlp())
    task.automatic_optimization = automatic
    trainer(FP8Precision("transformer_engine", scaling="delayed")).fit(task, loader(regression_batches(3)))
    assert te.updates == [4, 8, 12] and all(recipe.delayed() for recipe in te.calls)


def test_one_layer_of_a_pass_updates_the_delayed_amaxes(te):
    model = mlp(*[24] * 13)
    conversion = convert(model, backend="transformer_engine", scaling="delayed", keep_ends=False)
    for _ in range(2):
        with conversion.forward_context():
            model(torch.randn(3, 24))
    assert te.firsts == [True, *[False] * 11] * 2
    assert "= check_fp8_reduce_and_update()" in (SOURCE / "pytorch/module/linear.py").read_text()


def observed_casts(scaling, x):
    layer = nn.Linear(x.shape[1], 130, device=x.device)
    conversion = convert(layer, backend="transformer_engine", scaling=scaling, keep_ends=False)

    def step():
        with conversion.forward_context():
            output = layer(x)
        with conversion.backward_context():
            output.backward(torch.randn_like(output))

    return {role: values for (_, role), values in casts_seen(step).items()}


@pytest.mark.parametrize(
    ("scaling", "blocks", "gradient_dtype"),
    [
        ("current", [(999, 999)] * 3, E5M2),
        ("block", [(1, 128), (128, 128), (1, 128)], E4M3),
        ("mxfp8", [(1, 32)] * 3, E4M3),
    ],
)
def test_observers_see_each_block_scaled_as_the_librarys_reference_does(scaling, blocks, gradient_dtype, te):
    reference = {"torch": torch, "Tuple": tuple}
    function = definitions("pytorch/custom_recipes/reference_current_scaling.py")["_scale_from_amax_tensor"]
    exec(ast.unparse(function), reference)
    x = torch.randn(5, 150) * torch.randn(5, 150).mul(5).exp()
    x[1] = 0
    seen = observed_casts(scaling, x)
    for role, (height, width), dtype in zip(ROLES, blocks, [E4M3, E4M3, gradient_dtype], strict=True):
        values, after = ([b for rows in t.split(height) for b in rows.split(width, 1)] for t in seen[role])
        for block, actual in zip(values, after, strict=True):
            scale, *_ = reference[function.name](
                block.dtype, block.abs().max().view(1), dtype, eps=0.0, pow_2_scales=scaling != "current"
            )
            torch.testing.assert_close(actual, (block * scale).to(dtype).float() / scale, atol=0, rtol=1e-6)


def test_observers_see_what_a_stale_delayed_scale_clips(te):
    values, after = observed_casts("delayed", torch.randn(5, 150))["input"]
    assert values.max() > 2 and after.max() == 448 / 256
    assert (
        "self.fp8_meta[fp8_meta_tensor_key] = recipe_state" in (SOURCE / "pytorch/module/base.py").read_text()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCHEMES[:3])
def test_on_a_gpu_observers_see_every_cast(scaling):
    pytest.importorskip("transformer_engine.pytorch")
    seen = observed_casts(scaling, torch.randn(5, 150, device="cuda"))
    assert all(0.01 < error(*seen[role]) < 0.07 for role in ROLES)


def test_delayed_scaling_refuses_a_pass_outside_its_contexts(te):
    model = mlp()
    convert(model, backend="transformer_engine", scaling="delayed")
    with pytest.raises(RuntimeError, match="forward_context"):
        model(torch.randn(3, 24))


def test_amaxes_are_reduced_over_every_rank(te):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with convert(mlp(), backend="transformer_engine", scaling="delayed").forward_context():
            assert te.FP8GlobalStateManager.get_fp8_group() is torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("scaling", ["current", "delayed", "mxfp8"])
@pytest.mark.parametrize(
    ("fast_accum", "split"), [("forward", [False, True, True]), ("all", [False] * 3), ("none", [True] * 3)]
)
def test_fast_accum_sets_what_the_linear_layer_reads(scaling, fast_accum, split, te):
    recipe = convert(
        mlp(), backend="transformer_engine", scaling=scaling, fast_accum=fast_accum
    ).backend.recipe
    names = ["fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"]
    assert [getattr(recipe, name).use_split_accumulator for name in names] == split
    source = (SOURCE / "pytorch/module/linear.py").read_text()
    assert all(f'recipe, "{name}")' in source for name in names)


def test_the_default_is_current_scaling_and_a_users_recipe_is_used_but_not_changed(te):
    assert convert(mlp(), backend="transformer_engine").backend.recipe.float8_current_scaling()
    own = te.DelayedScaling(amax_history_len=7)
    before = repr(own)
    recipe = convert(mlp(), backend="transformer_engine", scaling=own, grad_format="e4m3").backend.recipe
    assert (recipe.amax_history_len, recipe.fp8_format) == (7, te.Format.E4M3)
    assert repr(own) == before != repr(recipe)


def test_what_it_lacks_is_refused_at_set_up(te):
    with pytest.raises(ValueError, match="Block scaling has no fast accumulation"):
        FP8Precision("transformer_engine", scaling="block", fast_accum="forward")
    with pytest.raises(ValueError, match="'delayed', 'block', 'mxfp8'"):
        FP8Precision("transformer_engine", scaling="rowwise")
    backend = FP8Precision("transformer_engine", scaling="mxfp8").conversion.backend
    with pytest.raises(RuntimeError, match="needs a GPU"):
        te.check_device(backend, torch.device("cpu"))
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        pytest.raises(RuntimeError, match=r"capability 10.*scaling='current'"),
    ):
        te.check_device(backend, torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCHEMES)
@pytest.mark.parametrize("recompute", [False, True])
def test_on_a_gpu_an_update_is_near_that_of_bf16(scaling, recompute):
    pytest.importorskip("transformer_engine.pytorch")
    if scaling == "mxfp8" and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("MXFP8 needs Blackwell")
    start, batches, updates = causal_lm(use_cache=False), [padded_batch(7) for _ in range(12)], []
    for options in ({"backend": "transformer_engine", "scaling": scaling}, {"exclude": "*"}):
        model = copy.deepcopy(start)
        if recompute:
            model.activation_checkpointing_enable()
        trainer(FP8Precision(**options), accelerator="cuda").fit(
            Task(model, torch.optim.SGD), loader(batches)
        )
        updates.append([p.cpu() - q for p, q in zip(model.parameters(), start.parameters(), strict=True)])
    assert 0.005 < error(*updates) < 0.25
