"""The rules by which launches, bytes and FLOPs are counted. docs/planning.md states them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# Operators that launch nothing, by the start of their names.
_FREE = (
    *("empty", "new_empty", "_unsafe_view", "lift_fresh"),
    *("_local_scalar_dense", "record_stream", "promote_types"),
)
# Each matmul, and the position of its left operand. The right one follows it.
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), 0),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "_scaled_addmm", "_scaled_addmm_"), 1),
}
_MATMUL_KINDS = {1: "fp8", 2: "bf16"}  # by the operands' bytes
_LOOKUPS = ("embedding", "gather", "all_gather_copy_in")  # they read only as much as they write
_OVERWRITES = ("copy_", "fill_", "zero_")


@dataclass
class Work:
    """What one device is asked to do."""

    launches: Counter[str] = field(default_factory=Counter)  # by kernel
    moved_bytes: Counter[str] = field(default_factory=Counter)  # by kernel, outside matmuls and attention
    flops: Counter[str] = field(default_factory=Counter)  # fp8, bf16, fp32 and attention
    sent_bytes: Counter[str] = field(default_factory=Counter)  # by collective

    def add(self, other: "Work", times: int) -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update({key: times * count for key, count in counts.items()})

    def launch(self, kernel: str, moved_bytes: int) -> None:
        self.launches[kernel] += 1
        self.moved_bytes[kernel] += moved_bytes

    def operator(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Count one PyTorch operator that is not a view."""
        if name.startswith(_FREE):
            return
        if name in _MATMULS:
            left, right = args[_MATMULS[name]], args[_MATMULS[name] + 1]
            # Grouped, the left operand may lack the groups that the right one has, or the other way round.
            columns = right.shape[-1] / (len(left) if left.ndim > right.ndim else 1)
            self.flops[_MATMUL_KINDS.get(left.itemsize, "fp32")] += round(2 * left.numel() * columns)
            self.launch(name, 0)
        elif name.startswith("_scaled_dot_product"):
            # Two matmuls forward and five backward, each over the causal half of the scores.
            query = inputs[0]  # (batch, heads, length, size); backward, its output's gradient
            self.flops["attention"] += query.numel() * query.shape[2] * (5 if "backward" in name else 2)
            self.launch(name.removeprefix("_scaled_dot_product_").replace("_for_cpu", ""), 0)
        else:
            self.launch(name, _moved_bytes(name, inputs, outputs))


def _moved_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _LOOKUPS:
        return 2 * outputs[0].nbytes
    if name == "index_add_":  # reads its source, and reads and writes as much of its target
        return 3 * inputs[2].nbytes
    ignores_first = name in _OVERWRITES or name.endswith(("_like", "_zeros", "_full"))
    return sum(t.nbytes for t in (*inputs[ignores_first:], *outputs))
