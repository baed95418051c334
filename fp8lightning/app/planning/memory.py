"""Following the memory that tensors take, as a GPU's allocator would report it."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor, UntypedStorage

from fp8lightning.app.planning.replacing import replacing


@dataclass
class _Allocation:
    nbytes: int = 0
    on_host: bool = False


class Memory:
    """A log of allocations. All are made on the CPU, so those that stay on the host are named afterwards."""

    def __init__(self) -> None:
        self._live: dict[int, _Allocation] = {}  # by the id of the storage
        self._changes: list[tuple[_Allocation, int]] = []
        self.largest_on_host = 0  # bytes of one tensor

    @property
    def now(self) -> int:
        """An index into `usage`."""
        return len(self._changes)

    def usage(self, on_host: bool = False) -> list[int]:
        """The bytes in use at each moment so far."""
        changes = (size if owner.on_host == on_host else 0 for owner, size in self._changes[:])
        return list(accumulate(changes, initial=0))

    def track(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self._live:
                self._live[id(storage)] = _Allocation()
                weakref.finalize(storage, self._free, id(storage)).atexit = False
            self._resize(id(storage), storage.nbytes())

    def place_on_host(self, tensors: Iterable[Tensor]) -> None:
        """For the whole of their lives."""
        for tensor in tensors:
            self._live[id(tensor.untyped_storage())].on_host = True
            self.largest_on_host = max(self.largest_on_host, tensor.nbytes)

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP2 frees an unsharded weight by resizing its storage, which no dispatch mode sees."""
        resize = UntypedStorage.resize_

        def tracked(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
            if id(storage) in self._live:
                self._resize(id(storage), nbytes)
            return resize(storage, nbytes)

        with replacing(UntypedStorage, "resize_", tracked):
            yield

    def _resize(self, key: int, nbytes: int) -> None:
        allocation = self._live[key]
        if change := nbytes - allocation.nbytes:
            allocation.nbytes = nbytes
            self._changes.append((allocation, change))

    def _free(self, key: int) -> None:
        self._resize(key, 0)
        del self._live[key]
