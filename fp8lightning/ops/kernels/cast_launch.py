"""Launching the cast kernel, and checking each of its variants before the first real launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import check_once, launch
from fp8lightning.ops.fp8 import E4M3, LIMIT_BITS, Cast, empty_codes, pad_matrix, quantize, scale_for
from fp8lightning.ops.kernels.cast import cast_kernel
from fp8lightning.ops.kernels.common import dense, dtypes_of, resident_programs, sample_like
from fp8lightning.ops.site import Site
from fp8lightning.ops.values import VALUES, shape_of


def cast(
    site: Site,
    op: str,
    inputs: Sequence[Tensor],
    rows: bool,
    columns: bool,
    scale: Tensor | None,
    hidden: Cast | None = None,
) -> Cast:
    """The kernel of `ops.cast.cast`. With swiglu_grad it also fills `hidden.columns`."""
    flags = rows, columns, scale is not None, hidden is not None
    with torch.cuda.device_of(inputs[0]):
        variant = (*_variant(op, inputs), site.dtype, site.exact, *flags)
        check_once(variant, lambda: _check_cast(site, op, _samples(op, inputs), *flags))
        return _cast(site, op, inputs, rows, columns, scale, hidden)


def evaluate(op: str, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The kernel of `ops.cast.evaluate`."""

    def run(inputs: Sequence[Tensor]) -> Tensor:
        out = inputs[0].new_empty(shape_of(op, inputs), dtype=dtype)
        _launch(("wide",), op, inputs, out, None)
        return out

    def check() -> None:
        samples = _samples(op, inputs)
        low, high = _bounds(op, samples)
        _assert_between(run(samples), low.to(dtype), high.to(dtype))

    with torch.cuda.device_of(inputs[0]):
        check_once((*_variant(op, inputs), dtype), check)
        return run(inputs)


def _cast(
    site: Site,
    op: str,
    inputs: Sequence[Tensor],
    rows: bool,
    columns: bool,
    scale: Tensor | None,
    hidden: Cast | None,
) -> Cast:
    first, (height, width) = inputs[0], shape_of(op, inputs)
    out = empty_codes(first, height, width, site.dtype) if rows else None
    out_t = empty_codes(first, width, height, site.dtype) if columns else None
    if scale is not None:
        _launch(("given",), op, inputs, out, out_t, hidden, scale)
    else:
        scale = first.new_empty((), dtype=torch.float32)  # not a view: cuBLASLt wants it 16-byte aligned
        _launch(("guess", "verify"), op, inputs, out, out_t, hidden, scale, site)
    return Cast(out, out_t, scale)


def _tiled_width(op: str, inputs: Sequence[Tensor]) -> int:
    return inputs[0].shape[1] // 2 if op.startswith("swiglu") else inputs[0].shape[1]


def _launch(
    modes: Sequence[str],
    op: str,
    inputs: Sequence[Tensor],
    out: Tensor | None,
    out_t: Tensor | None,
    hidden: Cast | None = None,
    scale: Tensor | None = None,
    site: Site | None = None,
) -> None:
    first = inputs[0]
    a, b, c = [*map(dense, inputs), None, None][:3]
    height, width = shape_of(op, inputs)[0], _tiled_width(op, inputs)
    tile_height, tile_width = (32, 128) if op == "swiglu_grad" else (64, 128)
    across = -(-(width if width % 16 == 0 else width + 15) // tile_width)  # tiles cover any padding too
    tiles = -(-height // tile_height) * across
    amax = first.new_zeros((), dtype=torch.int32) if site else None
    for mode in modes:
        programs = min(tiles, resident_programs(first.device)) if mode == "verify" else tiles
        launch(
            cast_kernel, (programs,),
            a, b, c, out, out_t, *((hidden.columns, hidden.scale) if hidden else (None, None)),
            scale, amax, site.history(first.device) if site else None,
            height, width, tiles, across, len(first), len(first) + (0 if b is None else len(b)),
            op, mode, LIMIT_BITS[site.dtype] if site else 0, site is not None and site.exact,
            width % 16 == 0, tile_height, tile_width, num_warps=4, moves_data=mode != "verify",
        )  # fmt: skip


def _variant(op: str, inputs: Sequence[Tensor]) -> tuple[object, ...]:
    return "cast", op, dtypes_of(*inputs), _tiled_width(op, inputs) % 16 == 0


def _samples(op: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Small inputs for the same variant, with whole tiles and partial ones."""
    height, width = 69, 144 if _tiled_width(op, inputs) % 16 == 0 else 139
    shapes: dict[str, list[tuple[int, ...]]] = {
        "plain": [(height, width), (21, width), (5, width)],
        "norm": [(height, width), (height,), (width,)],
        "swiglu": [(height, 2 * width)],
        "swiglu_grad": [(height, 2 * width), (height, width)],
        "softmax_grad": [(height, width), (height,), (height,)],
    }
    samples = [sample_like(like, *shapes[op][index], seed=index) for index, like in enumerate(inputs)]
    if op == "softmax_grad":
        samples[1] = samples[0].float().logsumexp(1)
        samples[2] = torch.arange(height).to(inputs[2]) * 2 - 1  # the first row is ignored
    return samples


def _bounds(op: str, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The definition's values, less and plus the error of a GPU's approximate exponential."""
    values = VALUES[op](*inputs)
    slack = 0 if op == "plain" else 1e-4 * values.abs() + 1e-6 * values.abs().max() * (values != 0)
    return values - slack, values + slack


def _assert_between(actual: Tensor, low: Tensor, high: Tensor) -> None:
    right = (low.float() <= actual.float()) & (actual.float() <= high.float())
    if not right.all():
        raise AssertionError(f"{int((~right).sum())} of {right.numel()} values are wrong.")


def assert_is_cast_of(result: Cast, op: str, inputs: Sequence[Tensor], spare_bits: int) -> None:
    """Raise unless every layout holds the definition's codes, at a scale near the definition's."""
    dtype = next(codes.dtype for codes in result[:2] if codes is not None)
    ratio = float(scale_for(VALUES[op](*inputs).abs().max(), dtype) * result.scale)
    if ratio not in [2**bits for bits in range(spare_bits + 1)]:
        raise AssertionError(f"The scale is {ratio} times the definition's.")
    low, high = (quantize(pad_matrix(bound), 1 / result.scale, dtype) for bound in _bounds(op, inputs))
    if result.rows is not None:
        _assert_between(result.rows, low, high)
    if result.columns is not None:
        _assert_between(result.columns.t(), low, high)


def _check_cast(
    like: Site, op: str, inputs: Sequence[Tensor], rows: bool, columns: bool, given: bool, with_hidden: bool
) -> None:
    def scale_of(op: str, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return 1 / scale_for(VALUES[op](*inputs).abs().max(), dtype)

    site = Site("check", like.role, like.dtype)
    for _ in range(1 if given else 2):  # the first guess is wrong and the second holds
        hidden = None
        if with_hidden:
            codes = empty_codes(inputs[1], inputs[1].shape[1], inputs[1].shape[0], E4M3)
            hidden = Cast(None, codes, scale_of("swiglu", inputs[:1], E4M3))
        scale = scale_of(op, inputs, site.dtype) if given else None
        result = _cast(site, op, inputs, rows, columns, scale, hidden)
        assert_is_cast_of(result, op, inputs, spare_bits=0 if site.exact else 1)
        if hidden:
            assert_is_cast_of(hidden, "swiglu", inputs[:1], spare_bits=0)
        history = site.history(inputs[0].device)
        history[0] = history[1]
