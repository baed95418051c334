import contextlib
import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fp8lightning import FP8Precision, convert
from fp8lightning.layers.model_matrices import layer_groups
from fp8lightning.ops import cast as cast_module
from fp8lightning.ops.observers import observing
from tests.kernel_harness import kernel_device, simulated_cublas, simulated_gpu
from tests.models import (
    FUSED_FAMILIES,
    VOCAB,
    Task,
    causal_lm,
    error,
    gradients,
    loader,
    mlp,
    padded_batch,
    regression_batches,
    trainer,
)


def roughened(model):
    """Norm weights and biases start as ones and zeros, and attention as uniform, which would hide faults."""
    for name, param in model.named_parameters():
        param.data += 0.3 * torch.randn_like(param) if param.dim() == 1 else 0
        param.data *= 8 if "q_proj" in name or "k_proj" in name else 1
    return model


def converted(model, **options):
    model = copy.deepcopy(model)
    convert(model, **options)
    return model


def step(model, batch):
    model.zero_grad()
    output = model(**batch)
    (3 * output.loss).backward()
    return output


def layers_cast_by(work):
    names = set()
    with observing(lambda quantizer, *_: names.add(quantizer.name)):
        work()
    return names


def fused_halves(model, batch):
    """Those of the first block that a step really runs fused."""
    names = layers_cast_by(lambda: step(model, batch))
    joined = {"self_attn": "qkv_proj", "mlp": "gate_up_proj"}
    return {half for half, matrix in joined.items() if f"model.layers.0.{half}.{matrix}" in names}


def ran_fused(model, batch):
    return fused_halves(model, batch) == {"self_attn", "mlp"}


@pytest.fixture
def unrounded():
    """Casts stay in float32, so the fused layers' algebra can be held to float32's own error."""
    with mock.patch.object(cast_module, "quantize", lambda values, scale, dtype: values * scale):
        yield


def packed_batch():
    batch = {"input_ids": torch.randint(3, VOCAB, (2, 11)), "use_cache": False}
    positions = torch.tensor([[*range(5), *range(6)], [*range(20, 31)]])
    return batch | {"position_ids": positions, "labels": batch["input_ids"]}


@pytest.mark.parametrize("family", FUSED_FAMILIES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("make_batch", [padded_batch, packed_batch])
@pytest.mark.parametrize("options", [{}, {"keep_ends": False, "recompute_mlp": True, "head_chunk": 16}])
def test_without_rounding_the_fused_model_is_the_plain_one(family, attention, make_batch, options, unrounded):
    plain, batch = roughened(causal_lm(family, attention, tie_word_embeddings=not options)), make_batch()
    assert_fused_is_plain(plain, batch, options)


def assert_fused_is_plain(plain, batch, options):
    fused = converted(plain, **options)
    assert ran_fused(fused, batch)
    actual, expected = step(fused, batch), step(plain, batch)
    torch.testing.assert_close(actual.loss, expected.loss)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-5)
    for (name, param), other in zip(fused.named_parameters(), plain.parameters(), strict=True):
        assert error(param.grad, other.grad) < 1e-4, name


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"mlp_bias": True, "attention_bias": True}, {}),
        ({"mlp_bias": True}, {"recompute_mlp": True, "fp8_head_backward": True, "head_chunk": 16}),
        ({"family": "Arcee", "hidden_act": "swish"}, {}),  # its MLP has no gate
        ({}, {"exclude": ["*.o_proj", "lm_head"]}),
        *(({"hidden_act": name}, {}) for name in ("gelu", "gelu_pytorch_tanh", "gelu_new")),
        ({"family": "Arcee", "hidden_act": "gelu", "mlp_bias": True}, {"recompute_mlp": True}),
    ],
)
def test_so_are_blocks_with_other_parts(config, options, unrounded):
    assert_fused_is_plain(roughened(causal_lm(**config)), padded_batch(3, 16), options)


@pytest.mark.parametrize("family", FUSED_FAMILIES)
@pytest.mark.parametrize("dtype", [None, "bf16", "fp16"])
def test_fusing_adds_no_error_to_that_of_fp8(family, dtype):
    plain, batch = causal_lm(family), padded_batch()
    step(plain, batch)
    errors = []
    for fuse in (True, False):
        model = copy.deepcopy(plain)
        conversion = convert(model, fuse=fuse, weight_dtype=dtype, keep_ends=False)
        model.zero_grad()
        with conversion.forward_context():
            loss = model(**batch).loss
        (loss * 1024).backward()
        errors.append(error([g.float() / 1024 * 3 for g in gradients(model)], gradients(plain)))
    assert 0.02 < errors[0] < min(0.15, 1.2 * errors[1])


@pytest.mark.parametrize(
    ("family", "options"), [("Qwen2", {"keep_ends": False}), ("Qwen3", {"recompute_mlp": True})]
)
def test_kernels_give_the_gradients_of_the_definitions(family, options):
    model, batch = converted(causal_lm(family, num_hidden_layers=1), **options), padded_batch(2, 9)
    twin = copy.deepcopy(model)
    expected = step(model, batch).loss
    with kernel_device() as device:
        actual = step(twin.to(device), {key: value.to(device) for key, value in batch.items()}).loss
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    assert error([g.cpu() for g in gradients(twin)], gradients(model)) < 0.03


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute_mlp", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_recomputing_and_caching_give_the_same_bits(reentrant, recompute_mlp, cached):
    model, batch = causal_lm(use_cache=False), padded_batch()
    expected = converted(model)
    step(expected, batch)
    conversion = convert(model, recompute_mlp=recompute_mlp, cache_weights=cached)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with conversion.cached_weights() if cached else contextlib.nullcontext():
        assert ran_fused(model, batch)
    torch.testing.assert_close(gradients(model), gradients(expected), rtol=0, atol=0)


def test_activation_checkpointing_does_not_repeat_a_blocks_last_matmul():
    model, batch = converted(causal_lm(use_cache=False), exclude="lm_head"), padded_batch()

    def fp8_matmuls():
        with simulated_gpu(compile=False, interpret=False), simulated_cublas() as calls:
            step(model, batch)
        return len(calls)

    assert fp8_matmuls() == 2 * 12
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert fp8_matmuls() == 2 * (12 + 3)


def test_frozen_parts_of_a_joined_matrix_get_no_gradient_and_the_rest_the_same():
    model, batch = converted(causal_lm()), padded_batch()
    step(model, batch)
    expected = {name: param.grad for name, param in model.named_parameters()}
    frozen = [name for name in expected if any(part in name for part in ("k_proj", "gate_proj", "lm_head"))]
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    assert ran_fused(model, batch)
    for name, param in model.named_parameters():
        assert param.grad is None if name in frozen else error(param.grad, expected[name]) < 1e-6


class TestHandingBack:
    @pytest.mark.parametrize(
        "part", ["self_attn", "self_attn.k_proj", "mlp", "mlp.act_fn", "mlp.down_proj", "input_layernorm"]
    )
    @pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
    @pytest.mark.filterwarnings("ignore:.*[bB]ackward hook")
    def test_a_hook_inside_a_block_runs_and_removing_it_brings_fusion_back(self, part, kind):
        model, batch, hook = converted(causal_lm()), padded_batch(), mock.Mock(return_value=None)
        with getattr(model.model.layers[0].get_submodule(part), f"register_{kind}")(hook):
            halves = fused_halves(model, batch)
        assert hook.call_count == 1 and halves == {"self_attn" if part.startswith("mlp") else "mlp"}
        assert ran_fused(model, batch)

    @pytest.mark.parametrize(
        ("config", "options", "half", "reason"),
        [
            ({"hidden_act": "gelu_10"}, {}, "mlp", "its activation"),
            ({}, {"exclude": "*.down_proj"}, "mlp", "excluded"),
            ({}, {"exclude": "*.v_proj"}, "self_attn", "excluded"),
            ({"family": "SmolLM3", "no_rope_layer_interval": 2}, {}, "self_attn", "its forward"),
        ],
    )
    def test_another_half_runs_unfused_and_is_reported(self, config, options, half, reason, unrounded):
        plain, batch = roughened(causal_lm(**config)), padded_batch()
        model = copy.deepcopy(plain)
        outcomes, (other,) = convert(model, **options).report.modules, {"self_attn", "mlp"} - {half}
        assert reason in outcomes[f"model.layers.0.{half}"] and outcomes[f"model.layers.0.{other}"] == "fused"
        assert fused_halves(model, batch) == {other}
        step(plain, batch)
        assert error(gradients(model), gradients(plain)) < 1e-4

    @pytest.mark.parametrize("family", FUSED_FAMILIES)
    @pytest.mark.parametrize("cache", [None, "static"])
    def test_generation_with_a_cache(self, family, cache, unrounded):
        plain, batch = roughened(causal_lm(family)).eval(), padded_batch()
        prompt = {"input_ids": batch["input_ids"][1:], "attention_mask": batch["attention_mask"][1:]}
        options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
        assert torch.equal(
            converted(plain, fp8_eval=True).generate(**prompt, **options), plain.generate(**prompt, **options)
        )

    def test_attentions_and_hidden_states_are_recorded_and_fusion_goes_on_afterwards(self, unrounded):
        plain, batch = causal_lm(attention="eager"), padded_batch()
        model, asked = converted(plain), {"output_attentions": True, "output_hidden_states": True}
        actual, expected = model(**batch, **asked), plain(**batch, **asked)
        torch.testing.assert_close(actual.attentions, expected.attentions)
        torch.testing.assert_close(actual.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-5)
        assert ran_fused(model, batch | {"output_hidden_states": True})

    def test_a_custom_loss_and_a_hooked_head_get_full_logits(self):
        model, batch = converted(causal_lm()), padded_batch()
        with model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * 0):
            assert model(**batch).loss.item() == pytest.approx(torch.tensor(VOCAB).log().item())
        model.loss_function = lambda logits, **_: logits.new_tensor(7.0)
        assert model(**batch).loss == 7

    def test_matrices_are_listed_as_they_will_be_multiplied(self):
        model = converted(causal_lm())
        model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
        assert sorted(len(group.layers) for group in layer_groups(model)) == [1] * 6 + [2, 3, 3]


class TestHead:
    @pytest.mark.parametrize(
        "extra",
        [
            {"num_items_in_batch": 50},
            {"num_items_in_batch": torch.tensor(50)},
            {"shift_labels": torch.arange(39).view(3, 13)},
            {"labels": torch.arange(39).view(3, 13) % 4, "ignore_index": 3},
            {"labels": torch.full((3, 13), -100)},
            {"return_dict": False},
        ],
    )
    def test_the_loss_is_that_of_transformers(self, extra, unrounded):
        plain, batch = causal_lm(), padded_batch() | extra
        models = converted(plain, head_chunk=10), plain
        losses = [model(**batch)[0] for model in models]
        torch.testing.assert_close(*losses, equal_nan=True)
        [loss.backward() for loss in losses]
        torch.testing.assert_close(*map(gradients, models), rtol=1e-3, atol=1e-6)

    @pytest.mark.parametrize(
        ("asked", "exclude", "limits"),
        [(True, [], (0.01, 0.1)), (True, ["lm_head"], (0, 1e-5)), (False, [], (0, 1e-5))],
    )
    def test_with_an_fp8_backward_pass_the_loss_stays_exact(self, asked, exclude, limits):
        plain, batch = causal_lm(), padded_batch()
        # One FP8 layer, which changes nothing, so that the model is fused.
        plain.model.layers[0].mlp.down_proj.weight.data.zero_()
        others = [name for name, _ in plain.named_modules() if name.endswith("_proj")][7:]
        others += [f"model.layers.0.{name}" for name in ("self_attn", "mlp.gate_proj", "mlp.up_proj")]
        model = converted(plain, exclude=others + exclude, head_chunk=16, fp8_head_backward=asked)
        torch.testing.assert_close(step(model, batch).loss, step(plain, batch).loss)
        for name in ("lm_head.weight", "model.norm.weight"):
            assert limits[0] <= error(*(m.get_parameter(name).grad for m in (model, plain))) < limits[1]

    @pytest.mark.parametrize("label", [VOCAB, -1])
    def test_a_label_outside_the_vocabulary_is_refused(self, label):
        batch = padded_batch()
        batch["labels"][2, 5] = label
        with pytest.raises(RuntimeError, match="out of bounds"):
            converted(causal_lm())(**batch)

    @pytest.mark.parametrize("keep_ends", [True, False])
    def test_full_logits_never_exist(self, keep_ends):
        shapes = []

        class Shapes(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **kwargs or {})
                shapes.append(getattr(result, "shape", torch.Size()))
                return result

        model = converted(causal_lm(vocab_size=1008), head_chunk=16, keep_ends=keep_ends)
        with Shapes():
            output = step(model, padded_batch(8, 30))
            assert output["loss"] is output[0] is output.get("loss") is output.loss and "logits" in output
        assert max(shape.numel() for shape in shapes if 1008 in shape and 64 not in shape) == 16 * 1008

    @pytest.mark.parametrize(
        "read",
        [
            lambda out: out.logits,
            lambda out: out["logits"],
            lambda out: out[1],
            lambda out: out[:2][1],
            lambda out: out.get("logits"),
            lambda out: out.to_tuple()[1],
            lambda out: dict(out)["logits"],
            lambda out: {**out}["logits"],
            lambda out: list(out.values())[1],
            lambda out: copy.copy(out).logits,
            lambda out: torch.utils._pytree.tree_map(lambda x: x, out).logits,
        ],
    )
    def test_logits_are_there_however_they_are_read_and_differentiable(self, read):
        model, batch = converted(causal_lm(use_cache=False)), padded_batch()
        with torch.autocast("cpu", torch.bfloat16):
            output, expected = model(**batch), model(batch["input_ids"], batch["attention_mask"]).logits
        with torch.no_grad():
            logits = read(output)
        assert logits.dtype == torch.bfloat16 and torch.equal(logits, expected)
        norm = model.model.norm.weight
        assert torch.equal(*(torch.autograd.grad(x.sum(), norm)[0] for x in (logits, expected)))

    def test_an_output_pickles_with_its_logits(self):
        with torch.no_grad():
            output = converted(causal_lm(use_cache=False))(**padded_batch())
        assert pickle.loads(pickle.dumps(output)).logits.shape == (3, 13, VOCAB)

    @pytest.mark.parametrize("fused", [False, True])
    def test_logits_are_refused_once_the_head_has_changed(self, fused):
        model = converted(causal_lm())
        output = step(model, padded_batch())
        torch.optim.SGD(model.parameters(), fused=fused).step()
        trainer(FP8Precision()).fit(Task(mlp()), loader(regression_batches(1)))  # is no reader of them
        with pytest.raises(RuntimeError, match="before the optimizer step"):
            output.logits  # noqa: B018


def test_a_saved_model_is_the_plain_one(tmp_path):
    plain = causal_lm()
    model = converted(plain, keep_ends=False)
    model.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"] and type(loaded.lm_head) is nn.Linear
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)

    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    assert ran_fused(torch.load(buffer, weights_only=False), padded_batch())
