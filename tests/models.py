"""Small models and batches, and the measures by which tests compare FP8 with high precision."""

import torch
import transformers as hf
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from fp8lightning.ops.observers import observing

VOCAB = 101
FUSED_FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3"]


def causal_lm(family="Llama", attention=None, **config):
    sizes = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    extra = {
        "Mistral": {"sliding_window": 4},
        "Qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
        "Gemma2": {"final_logit_softcapping": 0.5},
        "Mixtral": {"num_local_experts": 4},
    }.get(family, {})
    settings = getattr(hf, f"{family}Config")(**sizes | extra | config, attn_implementation=attention)
    return getattr(hf, f"{family}ForCausalLM")(settings)


def padded_batch(rows=3, length=13):
    """One row is padded on the right and one on the left."""
    ids = torch.randint(3, VOCAB, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, -4:] = mask[1, :3] = 0
    labels = ids.masked_fill(mask == 0, -100)
    # It is predicted at a padded position, which attends to nothing: a GPU and a CPU disagree on its output.
    labels[1, 3] = -100
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def mlp(*widths):
    widths = widths or (24, 64, 64, 64, 8)
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def error(actual, expected):
    """Relative error in the 2-norm, of tensors or of lists of them."""
    if not isinstance(actual, torch.Tensor):
        actual, expected = (torch.cat([t.flatten() for t in tensors]) for tensors in (actual, expected))
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def casts_seen(work):
    """By layer and role, the values before and after the last cast that `work()` makes."""
    seen = {}
    with observing(lambda cast, *values: seen.update({(cast.name, cast.role): [v.clone() for v in values]})):
        work()
    return seen


def gradients(model):
    return [p.grad for p in model.parameters() if p.requires_grad]


class Task(LightningModule):
    """A user's module: regression on (x, y), or a Hugging Face model's own loss on a dict."""

    def __init__(self, model, optimizer=torch.optim.AdamW, lr=1e-2):
        super().__init__()
        self.model, self.make_optimizer, self.lr = model, optimizer, lr
        self.losses = []

    def loss(self, batch):
        if isinstance(batch, dict):
            return self.model(**batch).loss
        return nn.functional.mse_loss(self.model(batch[0]).float(), batch[1])

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad], lr=self.lr)


def regression_batches(count, rows=32):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, rows, 24, generator=generator)
    return [(x, x[:, :8].sin()) for x in inputs]


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def trainer(*plugins, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_model_summary": False}
    return Trainer(plugins=list(plugins), **quiet | defaults | {"num_sanity_val_steps": 0} | options)
