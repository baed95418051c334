"""The stacks that a user would pick instead, each in a bare loop, so that none pays for a trainer."""

import argparse
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.pytorch_utils import Conv1D

from bench import workloads
from bench.clock import Clock
from bench.options import LLAMAS, PEERS, Peer
from fp8lightning import FP8AdamW
from fp8lightning.app.errors import as_user_error

_INSTALL = "Install the peers: pip install '.[peers]'"


def make_optimizer(kind: str, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    if kind == "flashoptim":
        with as_user_error("flashoptim", _INSTALL):
            from flashoptim import FlashAdamW
        return FlashAdamW(parameters, **workloads.ADAMW)
    if kind == "torchao":
        from torchao.optim import AdamWFp8

        return AdamWFp8(parameters, bf16_stochastic_round=True, **workloads.ADAMW)
    if kind == "fp8":
        return FP8AdamW(parameters, **workloads.ADAMW)
    return torch.optim.AdamW(parameters, fused=True, **workloads.ADAMW)


class OwnLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs).loss


class LlamaLoss(OwnLoss):
    """The head and the loss apart from the model, so that they can be compiled as one, or be Liger's."""

    def __init__(self, model: nn.Module, peer: Peer) -> None:
        super().__init__(model)
        self.liger = None
        if peer.loss == "liger":
            with as_user_error("liger-kernel", _INSTALL):
                from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
            self.liger = LigerFusedLinearCrossEntropyLoss()
        self.head_loss = torch.compile(_head_loss) if peer.compiled else _head_loss
        if peer.compiled:
            model.model.norm.compile()

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = self.model.model(input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        if self.liger:
            return self.liger(self.model.lm_head.weight, hidden, targets)
        return self.head_loss(self.model.lm_head, hidden, targets)


def _head_loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden).float(), targets)


def _convert(workload: workloads.Workload, peer: Peer, emulate: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # torchao does not know GPT-2's layers, so its users replace them first.
    for name, module in list(workload.model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.detach().t().contiguous()), module.bias
            workload.model.set_submodule(name, linear)
    convert_to_float8_training(
        workload.model,
        config=replace(Float8LinearConfig.from_recipe_name(peer.scaling), emulate=emulate),
        module_filter_fn=lambda _, name: name != workload.head or peer.loss == "fp8 head",
    )


def _shard(model: OwnLoss, device: torch.device) -> None:
    """FSDP2 on one rank, which is how torchtitan gets bf16 compute over fp32 weights."""
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16, torch.float32), init_device_mesh(device.type, (1,))
    for unit in (*workloads.blocks(model), model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def time_peer(options: argparse.Namespace, clock: Clock) -> int:
    peer, device = PEERS[options.stack], clock.device
    workload = workloads.build(
        options, clock.steps, device, torch.bfloat16 if peer.weights == "bf16" else torch.float32
    )
    if peer.scaling:
        _convert(workload, peer, emulate=options.toy)
    model = LlamaLoss(workload.model, peer) if options.model in LLAMAS else OwnLoss(workload.model)
    for block in workloads.blocks(model) if peer.compiled else ():
        block.compile()
    if peer.weights == "fsdp":
        _shard(model, device)
    optimizer = make_optimizer(peer.optimizer, model.parameters())

    batches = iter(workload.batches)
    clock.start()
    for _ in range(clock.steps):
        tokens, total = 0, 0.0
        for _, batch in zip(range(options.accumulate), batches, strict=False):
            inputs = {key: x.to(device, non_blocking=True) for key, x in workloads.inputs(batch).items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=peer.weights == "autocast"):
                loss = model(**inputs) / options.accumulate
            loss.backward()
            tokens, total = tokens + batch["tokens"], total + loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(tokens, total)
    if peer.weights == "fsdp":
        dist.destroy_process_group()
    return workload.classes
