"""Streaming optimizer state and gradients from the host through the device's Adam kernel."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from fp8lightning.ops.adam import AdamSettings, row_pieces
from fp8lightning.ops.adam_update import adam_update

PIECE_SIZE = 2**24  # entries: about 120 MB of state and fp32 gradients


class Streamer:
    """Pieces take turns on two streams, so that one's way back overlaps the next one's way in."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, torch.get_device_module(device)
        self.streams = itertools.cycle([self.backend.Stream(device) for _ in range(2)])
        self.in_use: list[Tensor] = []  # temporaries must outlive the streams' work on them

    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        state: Mapping[str, Tensor],
        step: Tensor,
        settings: AdamSettings,
        first_index: int,
    ) -> None:
        """`adam_update`, for `grad` and `state` that may be on the host. Call `wait` before reading any."""
        weight, grad = torch.atleast_1d(weight, grad)
        self.in_use += [weight, grad]
        for (rows, start), stream in zip(row_pieces(weight, PIECE_SIZE), self.streams, strict=False):
            stream.wait_stream(self.backend.current_stream(self.device))
            with self.backend.stream(stream):
                home = {key: torch.atleast_1d(value)[rows] for key, value in state.items()}
                away = {
                    key: value.to(self.device, non_blocking=True, copy=True) for key, value in home.items()
                }
                piece_grad = grad[rows].to(self.device, non_blocking=True)
                adam_update(weight[rows], piece_grad, away, step, settings, first_index + start)
                for key, value in home.items():
                    value.copy_(away[key], non_blocking=True)

    def wait(self) -> None:
        self.backend.synchronize(self.device)
        self.in_use.clear()
