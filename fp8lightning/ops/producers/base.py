"""What the cast needs to know of the matrix that it computes."""
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from fp8lightning.ops.dispatch import dtypes_of, sample_like
from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.launch import dense
from fp8lightning.ops.tiles import TILES, Tile

# Tensors or None, and after them any floats. The first is a tensor.
Inputs = Sequence[Any]


class Producer:
    """A matrix that the cast kernel computes tile by tile, so that it never reaches memory in 16 bits.

    `values` is its PyTorch definition. `function` is its Triton function, which takes
    `(arguments, rows, cols, M, N)` and returns a tuple of float32 tiles: one for each of the `parts`, and
    then one of the `byproduct`, if there is one. Outside the M x N of a part, a tile must be zero.

    The defaults suit a matrix whose inputs all have its rows, and the first its shape.
    """

    by_name: ClassVar[dict[str, "Producer"]] = {}  # a compiled graph names a producer by a string

    function: Any
    tile_name = "elementwise"
    parts = 1  # of equal width, side by side
    byproduct: "Producer | None" = None  # of the first input; `function` gets its values almost for free
    is_exact = False  # the kernel's values have the definition's bits

    def __init__(self, name: str) -> None:
        self.name = name
        self.by_name[name] = self

    def __repr__(self) -> str:
        return self.name

    def values(self, inputs: Inputs) -> Tensor:
        """The matrix, in float32."""
        raise NotImplementedError

    def shape(self, inputs: Inputs) -> tuple[int, int]:
        return inputs[0].shape

    def for_rows(self, inputs: Inputs, rows: slice) -> Inputs:
        """The inputs from which only those rows are computed."""
        return [each[rows] for each in inputs]

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        """What `function` takes, as a flat tuple."""
        return tuple([dense(each) if isinstance(each, Tensor) else each for each in inputs])

    def tile(self, inputs: Inputs) -> Tile:
        return TILES[self.tile_name]

    def variant(self, inputs: Inputs) -> Hashable:
        """All of `arguments` and `tile` that is compiled in."""
        return dtypes_of(*inputs)

    def sample(self, inputs: Inputs, height: int, width: int) -> Inputs:
        """Inputs of the same variant. Each part is `height` x `width`, unless the variant fixes a size."""
        part = self.shape(inputs)[1] // self.parts
        return [sample_like(x, height, width * x.shape[1] // part, seed=i) for i, x in enumerate(inputs)]


@jit
def load_tile(source, rows, cols, stride, mask):
    at = rows.to(tl.int64)[:, None] * stride + cols[None, :]
    return tl.load(source + at, mask=mask, other=0.0).to(tl.float32)


@jit
def inside(rows, cols, M, N):
    return (rows < M)[:, None] & (cols < N)[None, :]
