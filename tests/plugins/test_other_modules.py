"""Kinds of module that are no tidy transformer, with the plugin as the only change."""

import statistics

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

from fp8lightning import FP8Precision
from tests.models import loader, mlp, trainer


class Toy(LightningModule):
    """It draws its own batches, and `loss` is also what it is judged by."""

    steps, lr = 60, 1e-2

    def training_step(self, _):
        return self.loss()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class GAN(Toy):
    steps = 120

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic, self.generator = mlp(2, 64, 64, 1), mlp(8, 64, 64, 2)

    def samples(self, count):
        return torch.randn(count, 2) * 0.5 + 1, self.generator(torch.randn(count, 8))

    def training_step(self, _):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                real, fake = self.samples(64)
                loss = F.softplus(sign * self.critic(fake)).mean() + F.softplus(-self.critic(real)).mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()

    def loss(self):
        """The energy distance between the real and the generated samples."""
        real, fake = self.samples(512)
        return (
            2 * torch.cdist(real, fake).mean()
            - torch.cdist(real, real).mean()
            - torch.cdist(fake, fake).mean()
        )

    def configure_optimizers(self):
        pairs = (self.critic, 3e-3), (self.generator, 5e-4)
        return [torch.optim.Adam(net.parameters(), lr, betas=(0.0, 0.9)) for net, lr in pairs]


class UNet(Toy):
    steps, lr = 40, 3e-3

    def __init__(self):
        super().__init__()
        self.out, self.up = nn.Conv2d(33, 1, 3, padding=1), nn.ConvTranspose2d(32, 32, 2, 2)
        self.down, self.norm = nn.Conv2d(1, 32, 2, 2), nn.GroupNorm(4, 32)
        self.qkv, self.mix, self.time = nn.Linear(32, 96), nn.Linear(32, 32), mlp(1, 64, 32)

    def loss(self):
        images, noise, time = (
            torch.randn(16, 1, 1, 1).expand(-1, -1, 8, 8),
            torch.randn(16, 1, 8, 8),
            torch.rand(16, 1),
        )
        noisy = torch.lerp(images, noise, time[..., None, None])
        hidden = self.down(noisy) + self.time(time)[..., None, None]
        q, k, v = self.qkv(self.norm(hidden).flatten(2).transpose(1, 2)).chunk(3, -1)
        hidden = hidden + self.mix(F.scaled_dot_product_attention(q, k, v)).transpose(1, 2).view_as(hidden)
        return F.mse_loss(self.out(torch.cat([self.up(F.silu(hidden)), noisy], 1)), noise)


class Recommender(Toy):
    def __init__(self):
        super().__init__()
        self.head, self.users, self.items = nn.Linear(64, 1), nn.Embedding(20, 16), nn.EmbeddingBag(30, 16)
        self.body = nn.Sequential(
            nn.Linear(34, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
        )

    def loss(self):
        users, items = torch.randint(20, (128,)), torch.randint(30, (128, 2))
        numbers = torch.randn(128, 2) * torch.tensor([1.0, 30.0])
        clicks = (users % 2 + items[:, 0] % 2 + numbers[:, 0] + 0.5 * torch.randn(128) > 1).float()
        hidden = self.body(torch.cat([self.users(users), self.items(items), numbers], 1))
        return F.binary_cross_entropy_with_logits(self.head(hidden)[:, 0], clicks)


class GraphNetwork(Toy):
    def __init__(self):
        super().__init__()
        self.readout, self.encode = nn.Linear(64, 1), nn.Linear(4, 64)
        self.messages = nn.ModuleList(nn.Linear(128, 64) for _ in range(2))

    def loss(self):
        x, source, target = torch.randn(64, 4), torch.randint(64, (192,)), torch.randint(64, (192,))
        wanted, hidden = (
            torch.zeros(64).index_add(0, target, x[source, 0]) + 0.3 * torch.randn(64),
            self.encode(x),
        )
        for layer in self.messages:
            message = layer(torch.cat([hidden[source], hidden[target]], 1)).relu()
            hidden = hidden + torch.zeros_like(hidden).index_add(0, target, message) / 3
        return F.mse_loss(self.readout(hidden)[:, 0], wanted)


class Tagger(Toy):
    def __init__(self):
        super().__init__()
        self.tags, self.embedding = nn.Linear(64, 4), nn.Embedding(12, 16)
        self.lstm, self.project = nn.LSTM(16, 32, batch_first=True, bidirectional=True), nn.Linear(64, 64)

    def loss(self):
        words, lengths = torch.randint(12, (32, 8)), torch.randint(4, 9, (32,))
        tags = torch.where(torch.rand(32, 8) < 0.1, 0, words % 2 + 2 * (words.roll(1, 1) % 2))
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False)
        hidden, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=8)
        tags = tags.masked_fill(torch.arange(8) >= lengths[:, None], -100)
        return F.cross_entropy(self.tags(self.project(hidden).relu()).transpose(1, 2), tags)


@pytest.mark.parametrize(
    ("kind", "fp8_layers"),
    [
        (GAN, ["critic.2", "generator.2", "generator.4"]),
        (UNet, ["qkv", "mix", "time.2"]),
        (Recommender, ["body.3"]),
        (GraphNetwork, ["messages.0", "messages.1"]),
        (Tagger, ["project"]),
    ],
)
def test_over_three_seeds_the_loss_is_within_two_deviations_of_fp32s(kind, fp8_layers):
    def final_loss(seed, *plugins):
        torch.manual_seed(seed)
        module = kind()
        trainer(*plugins).fit(module, loader(range(kind.steps)))
        assert all(p.report.fp8_layers == fp8_layers and p.skipped_steps == 0 for p in plugins)
        torch.manual_seed(99)
        with torch.no_grad():
            return statistics.mean(module.eval().loss().item() for _ in range(8))

    fp32 = [final_loss(seed) for seed in range(3)]
    fp8 = [final_loss(seed, FP8Precision()) for seed in range(3)]
    print("\nlosses of", kind.__name__, "in fp32", fp32, "and in FP8", fp8)
    assert statistics.mean(fp8) <= statistics.mean(fp32) + 2 * statistics.stdev(fp32)
    assert statistics.mean(fp32) < 0.8 * kind().loss().item()  # so it has learned
