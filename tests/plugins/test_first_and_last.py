"""The first and last layers are found from how the model runs."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from fp8lightning import FP8FabricPrecision, FP8Precision
from fp8lightning.plugins.small_matmuls import Rates, advice
from tests.models import Task, causal_lm, error, loader, padded_batch, trainer


class Wired(LightningModule):
    """Linear layers a to e and an embedding, registered in a misleading order, and joined by `wiring`."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.losses = wiring, []
        self.embedding, self.norm = nn.Embedding(9, 16), nn.BatchNorm1d(16)
        self.e, self.c, self.a = (nn.Linear(16, 16) for _ in range(3))
        self.joined, self.d, self.b = nn.Linear(32, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, ids, x):
        return WIRINGS[self.wiring][0](self, self.embedding(ids), x)

    def training_step(self, batch):
        loss = F.dropout(self(*batch)).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def residual(m, _, x):
    x = m.a(x)
    for layer in (m.b, m.c, m.d):
        x = x + layer(x)
    return m.e(x)


def rollout(m, _, x):
    for _ in range(3):
        x = m.c(m.b(m.a(x)))
    return x


def written_into_a_buffer(m, tokens, x):
    both = torch.empty(len(x), 32)
    both[:, :16], both[:, 16:] = tokens, x
    return m.e(m.b(m.joined(both)))


def unknown_kernel(x):
    """Its result comes from memory that PyTorch has not seen written."""
    out = torch.empty(x.shape)
    out.numpy()[:] = x.detach().numpy()
    return out.requires_grad_()


# Each wiring, and the layers that it uses which belong in high precision.
WIRINGS = {
    "head first": (lambda m, tokens, _: m.e(m.b(m.a(tokens))), {"e"}),
    "raw beside an embedding": (
        lambda m, tokens, x: m.e(m.b(m.joined(torch.cat([tokens, x], 1)))),
        {"joined", "e"},
    ),
    "stacked": (
        lambda m, tokens, x: m.e(m.b(m.joined(torch.stack([tokens, x], 1).flatten(1)))),
        {"joined", "e"},
    ),
    "through numpy": (lambda m, _, x: m.e(m.b(m.a(torch.from_numpy(x.numpy() + 1)))), {"a", "e"}),
    "a registered buffer": (
        lambda m, *_: m.e(m.b(m.a(m.norm.running_var.expand(4, 16).clone()))),
        {"a", "e"},
    ),
    "rows chosen by a score": (lambda m, tokens, x: m.e(m.a(x[m.c(tokens).argmax(0)])), {"a", "e"}),
    "lazy": (lambda m, tokens, _: m.e(nn.LazyBatchNorm1d()(m.a(tokens))), {"e"}),
    "raw through a buffer": (written_into_a_buffer, {"joined", "e"}),
    "raw through a norm": (lambda m, tokens, x: m.e(m.b(m.a(m.norm(x)) + m.c(tokens))), {"a", "e"}),
    "a mask is no input": (lambda m, tokens, x: m.e(m.b(m.a(tokens) * (x > 0))), {"e"}),
    "noise": (lambda m, _, x: m.e(m.b(m.a(torch.randn(32, 16)))), {"a", "e"}),
    "two towers": (lambda m, tokens, x: m.c(m.b(m.a(x))) @ m.e(m.d(tokens)).T, {"a", "c", "e"}),
    "residual": (residual, {"a", "e"}),
    "rollout": (rollout, {"a", "c"}),
    "tied head": (lambda m, tokens, _: m.b(m.a(tokens)) @ m.embedding.weight.T, set()),
    "checkpointed": (
        lambda m, tokens, _: m.e(checkpoint(lambda x: m.b(m.a(x)), tokens, use_reentrant=False)),
        {"e"},
    ),
    "unknown kernel": (lambda m, tokens, _: m.e(m.b(unknown_kernel(m.a(tokens)))), {"e"}),
}


def batches(count=3):
    generator = torch.Generator().manual_seed(0)
    return [(torch.arange(32) % 9, torch.randn(32, 16, generator=generator)) for _ in range(count)]


def in_high_precision(plugin, module):
    """Among the layers that run."""
    ran = set()
    for name, layer in module.named_children():
        layer.register_forward_hook(lambda *_, name=name: ran.add(name))
    module(*batches()[0])
    return ran & plugin.report.high_precision_layers.keys()


@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_the_true_first_and_last_layers_stay_in_high_precision(wiring, backend):
    module, plugin = Wired(wiring), FP8Precision(backend)
    trainer(plugin).fit(module, loader(batches()))
    assert in_high_precision(plugin, module) == WIRINGS[wiring][1]


def test_under_fabric_too():
    module, plugin = Wired("raw beside an embedding"), FP8FabricPrecision()
    fabric = Fabric(accelerator="cpu", devices=1, plugins=[plugin])
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    for batch in batches():
        fabric.backward(model(*batch).square().mean())
        optimizer.step()
    assert in_high_precision(plugin, module) == {"joined", "e"}


def test_raw_inputs_are_exact_from_the_first_step():
    module, ((ids, x),) = Wired("raw beside an embedding"), batches(1)
    x[:, 0] *= 1e4
    seen, expected = [], module.joined(torch.cat([module.embedding(ids), x], 1))
    module.joined.register_forward_hook(lambda _, __, output: seen.append(output))
    trainer(FP8Precision()).fit(module, loader([(ids, x)]))
    assert torch.equal(seen[0], expected)


def test_watching_leaves_no_trace():
    start, results = Wired("raw through a norm"), []
    for plugins in ([FP8Precision(exclude="*", fp8_optimizer=False)], []):
        module = copy.deepcopy(start)
        torch.manual_seed(0)
        trainer(*plugins).fit(module, loader(batches()))
        results.append((module.losses, module.state_dict(), torch.get_rng_state()))
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_copy_made_in_the_first_step_can_be_pickled():
    class Copying(Wired):
        def training_step(self, batch):
            self.copies = [copy.deepcopy(self.a)]
            return super().training_step(batch)

    module, x = Copying("head first"), torch.randn(2, 16)
    trainer(FP8Precision()).fit(module, loader(batches(1)))
    assert torch.equal(pickle.loads(pickle.dumps(module.copies[0]))(x), module.copies[0](x))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_compiled_functions_and_higher_order_operators_run_as_they_would():
    compilations = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: compilations.append(graph) or graph)

    class Compiling(Wired):
        def forward(self, ids, x):
            with torch.no_grad():
                attended = flex_attention(*[x[None, None]] * 3)[0, 0]
            return self.e(double(self.b(self.a(attended))))

    module, plugin = Compiling(None), FP8Precision()
    trainer(plugin).fit(module, loader(batches()))
    assert len(compilations) == 1 and in_high_precision(plugin, module) == {"a", "e"}


def test_a_compiled_model_whose_head_comes_first_is_known_by_its_vocabulary():
    model = nn.ModuleDict(
        {"head": nn.Linear(16, 9), "embedding": nn.Embedding(9, 16), "b": nn.Linear(16, 16)}
    )
    model["c"], plugin = nn.Linear(16, 16), FP8Precision()
    assert model["head"] in plugin.conversion.prepare(model).last


@pytest.mark.parametrize("released", [False, True])
def test_a_checkpoint_keeps_its_choice(released, tmp_path):
    start, path = Wired("raw beside an embedding"), tmp_path / "step.ckpt"
    first, unbroken = (trainer(FP8Precision(), max_epochs=epochs) for epochs in (1, 2))
    first.fit(copy.deepcopy(start), loader(batches()))
    first.save_checkpoint(path)
    if released:
        saved = torch.load(path, weights_only=True)
        saved["FP8Precision"]["version"] = 1
        del saved["FP8Precision"]["layers"]
        torch.save(saved, path)
    module, plugin = Wired("raw beside an embedding" if released else "head first"), FP8Precision()
    trainer(plugin, max_epochs=2).fit(module, loader(batches()), ckpt_path=path, weights_only=True)
    unbroken.fit(start, loader(batches()))
    expected = {"b"} if released else unbroken.precision_plugin.report.high_precision_layers.keys()
    assert plugin.report.high_precision_layers.keys() == expected


def test_a_projection_before_a_fused_model_is_first_but_not_last():
    class Projecting(Task):
        def loss(self, batch):
            return self.model(inputs_embeds=self.second(self.first(batch["x"])), labels=batch["labels"]).loss

    task, plugin = Projecting(causal_lm()), FP8Precision()
    task.first, task.second = nn.Linear(8, 64), nn.Linear(64, 64)
    trainer(plugin).fit(task, loader([padded_batch() | {"x": torch.randn(3, 13, 8)}] * 2))
    assert plugin.report.high_precision_layers.keys() == {"first", "model.lm_head"}
    assert list(plugin.report.modules.values()).count("fused") == 4


def test_falcons_linear_layers_are_converted():
    import transformers as hf

    config = hf.FalconConfig(
        vocab_size=101, hidden_size=64, num_hidden_layers=1, num_attention_heads=4, bias=True
    )
    plain, batch, plugin = Task(hf.FalconForCausalLM(config), lr=0.0), padded_batch(), FP8Precision()
    task = copy.deepcopy(plain)
    trainer(plugin).fit(task, loader([batch]))
    assert len(plugin.report.fp8_layers) == 4
    assert 0.005 < error(*(each.model(batch["input_ids"]).logits for each in (task, plain))) < 0.15


@pytest.mark.parametrize(
    ("tokens", "width", "is_fused", "pays"),
    [
        (256, 512, False, False),
        (16384, 768, False, False),
        (16384, 4096, False, True),
        (16384, 2048, True, True),
        (128, 4096, True, False),
    ],
)
def test_small_matmuls_get_one_line_of_advice(tokens, width, is_fused, pays):
    message = advice([(tokens, width, width, is_fused)] * 4, Rates(790e12, 1365e12, 2.4e12))
    assert (
        message is None if pays else f"{tokens} x {width} x {width}" in message and "micro-batch" in message
    )
