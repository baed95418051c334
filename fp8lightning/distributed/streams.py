"""A second CUDA stream, so that moving gradients overlaps the rest of backward."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# Compute waits once the side stream is this far behind, which bounds the memory that it pins down.
BACKLOG_BYTES = 256 << 20


class SideStream:
    """Runs work beside the current stream on a GPU, and in line on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._backlog: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()

    @contextmanager
    def reading(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Run the body after all that is queued so far. `inputs` are what it reads and may then drop.

        They stay referenced until compute has waited for the body. `record_stream` would do too, but it
        frees memory at unpredictable times.
        """
        if self._stream is None:
            yield
            return
        self._catch_up(BACKLOG_BYTES)
        held = list(inputs)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            yield
        self._backlog.append((self._stream.record_event(), held))

    def join(self) -> None:
        """Make the current stream, not the host, wait for all side work."""
        self._catch_up(-1)

    def _catch_up(self, allowed_bytes: int) -> None:
        while self._backlog and sum(t.nbytes for _, held in self._backlog for t in held) > allowed_bytes:
            self._backlog[0][0].wait()
            self._backlog.popleft()
