"""Gradients under DistributedDataParallel, which says when they are ready while a Reducer averages them."""

from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.gradients import Gradients
from fp8lightning.distributed.reduction import Reducer


class ReplicatedGradients(Gradients):
    """DDP must have `gradient_as_bucket_view`, so that a plain `.grad` is averaged in place."""

    def __init__(self, ddp: DistributedDataParallel, totals: Accumulator, reduce_dtype: torch.dtype) -> None:
        named = ddp.module.named_parameters()
        self._names = {
            p: name for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore
        }
        super().__init__(ddp.module.parameters(), totals)
        self._reducer = Reducer(reduce_dtype, ddp.process_group)
        self._finds_unused = ddp.find_unused_parameters or ddp.static_graph
        # DDP regroups its buckets after the first step. The order of a sum follows its place in the message,
        # so a resumed run would round differently. These groups never change.
        self._groups = _grouped(list(self._names)[::-1], ddp.bucket_bytes_cap)
        self._waiting: list[list[Tensor]] = []
        self._ready: dict[Tensor, Tensor] = {}
        self._sync = False
        ddp.register_comm_hook(None, self._bucket_is_ready)

    def begin(self, sync: bool) -> None:
        super().begin(sync)
        self._sync = sync
        self._waiting = list(self._groups) if sync else []
        if sync and self._finds_unused:
            for param in self.totals:  # DDP expects a gradient on whatever an earlier micro-batch used
                param.grad = torch.zeros_like(param)

    def end(self) -> None:
        super().end()
        if self._waiting:
            raise RuntimeError(
                "Some parameters were unused in this rank's backward pass, so gradients cannot be averaged. "
                "If that is intended, pass FP8DDPStrategy(find_unused_parameters=True); if they never train, "
                f"freeze them. Among those still awaited: {self._awaited()}."
            )
        for param in self.params:
            if self._sync and param.grad is None:  # no rank used it
                self.totals.pop(param, None)
            param.grad = None

    def _take(self, param: Tensor) -> None:
        gradient = param.grad
        super()._take(param)
        if self._sync:  # DDP's own hook runs next, and needs it
            param.grad = gradient
        elif self._finds_unused and gradient is not None:  # it only notes that there is one
            param.grad = param.new_zeros(()).expand_as(param)

    def _bucket_is_ready(self, state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        self._ready.update(zip(bucket.parameters(), bucket.gradients(), strict=True))
        for group in [g for g in self._waiting if all(param in self._ready for param in g)]:
            self._waiting = [other for other in self._waiting if other is not group]
            self._average({param: self._ready.pop(param) for param in group})
        done: torch.futures.Future[Tensor] = torch.futures.Future(devices=_cuda_only(self.totals.device))
        done.set_result(bucket.buffer())  # `end` waits for the side stream
        return done

    @torch.no_grad()
    def _average(self, views: dict[Tensor, Tensor]) -> None:
        for param in views:
            if self._manages(param) and param not in self.totals:
                self.totals.add(param, torch.zeros_like(param))
        sums = [self.totals[p].values if p in self.totals else view for p, view in views.items()]
        with self._side.reading(sums), ExitStack() as edits:
            self._reducer.average_(
                [
                    edits.enter_context(self.totals[p].editing()) if p in self.totals else views[p]
                    for p in views
                ]
            )

    def _awaited(self) -> str:
        awaited = [p for group in self._waiting for p in group if p not in self._ready]
        return ", ".join([self._names[p] for p in awaited if p.grad is None][:5]) or self._names[awaited[0]]


def _grouped(params: list[Tensor], group_bytes: int) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    room = 0
    for param in params:
        if param.nbytes > room:
            groups.append([])
            room = group_bytes
        groups[-1].append(param)
        room -= param.nbytes
    return groups


def _cuda_only(device: torch.device) -> list[int | str | torch.device] | None:
    return [device] if device.type == "cuda" else None
