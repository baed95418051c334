"""What conversion does to each kind of module that users have."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, prune

from fp8lightning import convert, revert
from fp8lightning.layers.linear import FP8Linear
from fp8lightning.ops.observers import observing
from tests.models import causal_lm, error, mlp, padded_batch

BACKENDS = pytest.mark.parametrize("backend", ["native", "torchao"])


class OwnForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnParameter(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.extra = nn.Parameter(torch.ones(3))


class OwnInit(nn.Linear):
    def reset_parameters(self):
        nn.init.eye_(self.weight)


def with_replaced_forward(layer):
    layer.forward = lambda x: x
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (OwnForward(16, 16), "forward of its own"),
        (with_replaced_forward(nn.Linear(16, 16)), "forward of its own"),
        (OwnParameter(16, 16), "parameters of its own"),
        (parametrizations.weight_norm(nn.Linear(16, 16)), "parametrized"),
        (prune.identity(nn.Linear(16, 16), "weight"), "parametrized"),
        (nn.LazyLinear(16), "lazy"),
        (nn.Linear(16, 16).double(), "float64"),
    ],
)
def test_a_layer_that_is_more_than_a_matmul_is_left_alone_and_reported(layer, reason, capsys):
    model, kind = nn.Sequential(layer, nn.Linear(16, 16)), type(layer)
    report = convert(model, keep_ends=False).report
    assert type(layer) is kind and report.fp8_layers == ["1"] and reason in report.high_precision_layers["0"]
    assert reason in capsys.readouterr().out


def test_a_subclass_that_only_initializes_differently_keeps_its_class():
    model = nn.Sequential(OwnInit(16, 16))
    convert(model, keep_ends=False)
    for layer in (model[0], pickle.loads(pickle.dumps(model))[0]):
        assert isinstance(layer, OwnInit) and isinstance(layer, FP8Linear)


@BACKENDS
def test_hooks_mode_frozen_and_tied_weights_and_shared_modules_are_kept(backend):
    shared, tied, frozen = (
        nn.Linear(16, 16),
        nn.Linear(16, 16),
        nn.Linear(16, 16).requires_grad_(False).eval(),
    )
    tied.weight = shared.weight
    model, hook = nn.Sequential(shared, tied, frozen, shared), mock.Mock(return_value=None)
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    shared.register_forward_hook(hook)
    assert convert(model, backend=backend, keep_ends=False).report.fp8_layers == ["0", "1", "2"]
    assert list(model) == [shared, tied, frozen, shared] and not frozen.training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.state_dict().keys() == plain.state_dict().keys()
    x = torch.randn(64, 16)
    for each in (model, plain):
        each(x).square().sum().backward()
    assert hook.call_count == 2 and frozen.weight.grad is None
    assert error(shared.weight.grad, plain[0].weight.grad) < 0.2


def test_the_ends_stay_wide_unless_an_embedding_comes_first():
    assert convert(mlp()).report.fp8_layers == ["2", "4"]
    assert convert(nn.Sequential(nn.Embedding(5, 24), *mlp())).report.fp8_layers == ["1", "3", "5"]


def test_every_hugging_face_head_is_an_output_layer_and_a_metric_is_none():
    metric = torchmetrics.MeanMetric()
    metric.network = nn.Linear(4, 4)
    report = convert(nn.ModuleDict({"teacher": causal_lm(), "student": causal_lm(), "metric": metric})).report
    assert report.high_precision_layers == {
        "teacher.lm_head": "output layer (keep_ends)",
        "student.lm_head": "output layer (keep_ends)",
        "metric.network": "part of a metric",
    }


def test_routers_stay_wide_but_other_gates_do_not():
    experts = nn.ModuleDict({"gate": nn.Linear(16, 2), "experts": nn.ModuleList([nn.Linear(16, 16)])})
    model = nn.ModuleDict({"moe": experts, "glu": nn.ModuleDict({"gate": nn.Linear(16, 16)})})
    assert convert(model, keep_ends=False).report.high_precision_layers == {"moe.gate": "expert router"}


def test_experts_in_one_parameter_are_reported():
    others = convert(causal_lm("Mixtral")).report.high_precision_layers
    assert "3-D parameter" in others["model.layers.0.mlp.experts.gate_up_proj"]
    assert others["model.layers.0.mlp.gate.weight"] == "expert router"


@pytest.mark.parametrize("training", [True, False])
def test_the_report_counts_just_what_runs_in_fp8_in_torchs_transformer(training):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).train(training)
    report, ran = convert(model, keep_ends=False, fp8_eval=True).report, set()
    with torch.no_grad(), observing(lambda quantizer, *_: ran.add(quantizer.name)):
        model(torch.randn(2, 5, 32), src_key_padding_mask=torch.arange(5) >= torch.tensor([[3], [5]]))
    assert ran == set(report.fp8_layers) and len(ran) == 4
    assert {
        "layers.0.self_attn.in_proj_weight",
        "layers.0.self_attn.out_proj",
    } <= report.high_precision_layers.keys()


@pytest.mark.parametrize(
    ("exclude", "count"),
    [
        ("*.o_proj", 12),
        (["model.layers.0"], 7),
        (["*.mlp", "*.0.*.[qk]_proj"], 6),
        (lambda name, layer: layer.in_features > 64, 12),
        (["*"], 0),
    ],
)
def test_exclude(exclude, count):
    model = causal_lm()
    report = convert(model, exclude=exclude).report
    assert len(report.fp8_layers) == count == sum(isinstance(m, FP8Linear) for m in model.modules())


def test_excluding_everything_leaves_the_model_as_it_was():
    model, batch = causal_lm(), padded_batch()
    expected = model(**batch).loss
    convert(model, exclude=["*"])
    assert torch.equal(model(**batch).loss, expected)


@pytest.mark.parametrize("pattern", ["lm_head", "model.lm_haed", "*.embed_tokens"])
def test_a_pattern_that_matches_no_layer_is_an_error_and_nothing_is_changed(pattern):
    model = nn.ModuleDict({"model": causal_lm()})
    with pytest.raises(ValueError, match=r"matches no linear layer.*'model\."):
        convert(model, exclude=[pattern], weight_dtype="bf16")
    assert not any(isinstance(m, FP8Linear) for m in model.modules())
    assert {p.dtype for p in model.parameters()} == {torch.float32}


def test_patterns_need_not_know_of_torch_compile():
    model = nn.ModuleDict({"net": torch.compile(mlp())})
    assert convert(model, exclude="net.2").report.fp8_layers == ["net._orig_mod.4"]


def test_weight_dtype_leaves_buffers_and_batch_norm_alone():
    model = nn.ModuleDict({"lm": causal_lm(), "net": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))})
    buffers = [buffer.clone() for buffer in model.buffers()]
    conversion = convert(model, weight_dtype=torch.bfloat16)
    assert {p.dtype for p in model.lm.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(list(model.buffers()), buffers, rtol=0, atol=0)
    with conversion.forward_context():
        assert model.net(torch.randn(3, 4)).isfinite().all()


def test_converting_again_with_other_options_and_reverting():
    model, batch = causal_lm(), padded_batch()
    kinds, expected = [type(m) for m in model.modules()], model(**batch).loss
    convert(model, keep_ends=False)
    convert(model, backend="torchao", exclude="*.mlp")
    assert sum(isinstance(m, FP8Linear) for m in model.modules()) == 8 and type(model) is kinds[0]
    revert(model)
    assert [type(m) for m in model.modules()] == kinds and torch.equal(model(**batch).loss, expected)


def test_a_layer_parametrized_after_conversion_is_wide_after_the_next():
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(3, 16)
    convert(model, keep_ends=False)
    layer = parametrizations.weight_norm(model[0])
    assert convert(model, keep_ends=False).report.fp8_layers == []
    assert torch.equal(model(x), nn.functional.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "te"}, "'native', 'torchao', 'transformer_engine'"),
        ({"scaling": "rowwise"}, "backend='native'.*'tensorwise'"),
        ({"backend": "torchao", "scaling": "delayed"}, "'rowwise', 'rowwise_with_gw_hp'"),
        ({"backend": "torchao", "scaling": "rowwise", "grad_format": "e5m2"}, "E4M3 gradients"),
        ({"backend": "torchao", "recompute_mlp": True}, "needs backend='native'"),
        ({"recompute_mlp": True}, "needs fused MLPs"),
        ({"fast_accum": True}, "'forward', 'all', 'none'"),
        ({"keep_ends": "false"}, "True, False"),
        ({"weight_dtype": torch.float8_e4m3fn}, "'bf16', 'fp16'"),
        ({"head_chunk": 0}, "1 or more"),
    ],
)
def test_a_bad_option_names_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        convert(mlp(), **options)


@BACKENDS
def test_a_gpu_without_fp8_is_refused(backend):
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        mock.patch("torch.cuda.get_device_name", return_value="NVIDIA A100"),
        pytest.raises(RuntimeError, match=r"A100 has no FP8 matmuls.*Hopper.*bf16-mixed"),
    ):
        convert(mlp(), backend=backend).apply(mlp(), torch.device("cuda"))
