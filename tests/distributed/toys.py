"""Small models, and one way to train them under any strategy on the same global batches."""

from functools import partial

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from fp8lightning import FP8DDPStrategy, FP8FSDPStrategy

STAGES = (0, 1, 2, 3)  # 0 is DDP
BATCH = 12  # splits evenly over 1 to 4 ranks
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-2)


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def strategy_for(stage, **options):
    return (
        FP8FSDPStrategy(stage=stage, **{"fp8_gather": True} | options) if stage else FP8DDPStrategy(**options)
    )


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Steps(pl.LightningModule):
    """All four step methods, round a subclass's `loss`."""

    def __init__(self, optimizer=SGD):
        super().__init__()
        self.optimizer, self.losses = optimizer, []

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(batch))

    test_step = validation_step

    def predict_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Toy(Steps):
    """What sharding finds awkward: odd rows, fewer rows than ranks, a tie, a 0-dim and a frozen weight."""

    def __init__(self, optimizer=SGD, width=10, inner=7, seed=0):
        super().__init__(optimizer)
        torch.manual_seed(seed)
        self.embed = nn.Embedding(17, width)
        self.blocks = nn.ModuleList([Block(width, inner), Block(width, 1), Block(width, inner)])
        self.head = nn.Linear(width, 17)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.blocks[2].up.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature

    def loss(self, batch):
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())


class Llama(Steps):
    def __init__(self, optimizer=ADAMW, seed=0, **config):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__(optimizer)
        torch.manual_seed(seed)
        sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 17}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
        self.model = LlamaForCausalLM(LlamaConfig(**sizes | heads | config))

    def loss(self, batch):
        return self.model(input_ids=batch, labels=batch).loss


def tokens(steps, first=0):
    """`(steps, BATCH, length)`, the same for a step wherever the run starts."""
    draw = lambda step: torch.randint(17, (BATCH, 5), generator=torch.Generator().manual_seed(step))  # noqa: E731
    return torch.stack([draw(step) for step in range(first, first + steps)])


def loader(steps, accumulate=1, first=0):
    """This rank's micro-batches."""
    mine = tokens(steps, first).chunk(world(), dim=1)[rank()]
    return DataLoader([micro for step in mine for micro in step.chunk(accumulate)], batch_size=None)


def trainer_for(strategy="auto", **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    run = {"accelerator": "cpu", "devices": world(), "max_epochs": 1, "use_distributed_sampler": False}
    return pl.Trainer(strategy=strategy, enable_model_summary=False, **quiet | run | options)


def fit(model, strategy="auto", steps=3, accumulate=1, **options):
    trainer = trainer_for(strategy, accumulate_grad_batches=accumulate, **options)
    trainer.fit(model, loader(steps, accumulate))
    return trainer


def weights(model):
    """Whole, in fp32, on every rank."""
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in model.state_dict().items()}
    return {key: value.detach().to("cpu", torch.float32, copy=True) for key, value in whole.items()}


def trained(model, *args, **options):
    fit(model, *args, **options)
    return weights(model)


def update_error(got, wanted, start):
    """How far `got` is from `wanted`, as a share of the way from `start` to `wanted`."""
    assert got.keys() == wanted.keys()
    error, update = (torch.cat([(wanted[k] - other[k]).flatten() for k in wanted]) for other in (got, start))
    return (error.norm() / update.norm()).item()


def assert_same(got, wanted, note=""):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda message: f"{note}: {message}")
