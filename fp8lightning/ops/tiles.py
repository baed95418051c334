"""How much of its tensor one program of each kernel takes. scripts/sweep_tiles.py times other choices."""

import functools
from typing import NamedTuple


class Tile(NamedTuple):
    height: int
    width: int
    warps: int


TILES = {
    # Casts, by their producer.
    "elementwise": Tile(64, 128, 4),
    "activation_grad": Tile(32, 128, 4),
    "rope_grad": Tile(64, 128, 8),
    "softmax_grad": Tile(64, 128, 4),
    # These three are reshaped by `of_full_rows`.
    "norm": Tile(4, 2048, 8),
    "norm_backward": Tile(1, 2048, 4),
    "rope": Tile(16, 32, 2),
    "cross_entropy": Tile(1, 4096, 4),
    "accumulate": Tile(1, 2048, 8),
    # Adam's height counts blocks of state. Eight entries a thread fit in 64 registers, so 32 warps run at
    # once. Rows that are not aligned are read entry by entry, and then one warp keeps reductions cheap.
    "adam": Tile(8, 128, 4),
    "adam_unaligned": Tile(2, 128, 1),
}


@functools.cache
def of_full_rows(tile: Tile, width: int) -> Tile:
    """A tile of the same area that spans rows of `width`, or one row and more warps if that is too small."""
    area, width = tile.height * tile.width, 1 << (width - 1).bit_length()
    return Tile(max(1, area // width), width, min(16, tile.warps * max(1, width // area)))
