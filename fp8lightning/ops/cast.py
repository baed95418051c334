"""Computing a matrix and casting it to FP8 in one go. `values` lists the ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import runs_kernels
from fp8lightning.ops.fp8 import Cast, empty_codes, pad_matrix, quantize, scale_for
from fp8lightning.ops.observers import is_observed, show
from fp8lightning.ops.site import Site
from fp8lightning.ops.values import VALUES, inputs_for_rows, shape_of


def cast(
    site: Site, op: str, *inputs: Tensor, rows: bool = True, columns: bool = True, scale: Tensor | None = None
) -> Cast:
    """Cast `op(*inputs)` to the layouts asked for. `scale` repeats an earlier cast of the same values."""
    if torch.compiler.is_compiling():
        by_rows, by_columns, new_scale = _opaque_cast(
            site.handle, site.dtype, op, inputs, rows, columns, scale
        )
        return Cast(by_rows if rows else None, by_columns if columns else None, new_scale)
    site.used = True
    if runs_kernels(inputs[0]):
        from fp8lightning.ops.kernels import cast_launch

        result = cast_launch.cast(site, op, inputs, rows, columns, scale)
    else:
        result = _cast_definition(VALUES[op](*inputs), site.dtype, rows, columns, scale)
    if scale is None:
        _show_observers(site, op, inputs, result)
    return result


def _cast_definition(
    values: Tensor, dtype: torch.dtype, rows: bool, columns: bool, scale: Tensor | None
) -> Cast:
    if scale is None:
        scale = 1 / scale_for(values.abs().amax(), dtype)
    codes = quantize(pad_matrix(values), 1 / scale, dtype)
    return Cast(codes.contiguous() if rows else None, codes.t().contiguous() if columns else None, scale)


def cast_swiglu_backward(
    grad_site: Site, hidden_site: Site, gate_up: Tensor, grad: Tensor, hidden_scale: Tensor
) -> tuple[Cast, Cast]:
    """The gradient of `gate_up`, and the columns of `swiglu(gate_up)` again, from one read of `gate_up`."""
    if not runs_kernels(gate_up):
        hidden = cast(hidden_site, "swiglu", gate_up, rows=False, scale=hidden_scale)
        return cast(grad_site, "swiglu_grad", gate_up, grad), hidden
    from fp8lightning.ops.kernels import cast_launch

    hidden = Cast(None, empty_codes(grad, grad.shape[1], grad.shape[0], hidden_site.dtype), hidden_scale)
    result = cast_launch.cast(grad_site, "swiglu_grad", (gate_up, grad), True, True, None, hidden)
    _show_observers(grad_site, "swiglu_grad", (gate_up, grad), result)
    return result, hidden


def evaluate(op: str, *inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """`op(*inputs)` in a wide dtype, for a layer that stays out of FP8."""
    if not runs_kernels(inputs[0]):
        return VALUES[op](*inputs).to(dtype)
    from fp8lightning.ops.kernels import cast_launch

    return cast_launch.evaluate(op, inputs, dtype)


def _show_observers(site: Site, op: str, inputs: Sequence[Tensor], result: Cast) -> None:
    def piece(rows: slice) -> tuple[Tensor, Tensor]:
        values = VALUES[op](*inputs_for_rows(op, inputs, rows)).detach()
        return values, result.dequantized(rows)[:, : values.shape[1]]

    if is_observed():
        show(site, shape_of(op, inputs), piece)


@torch.library.custom_op("fp8lightning::cast", mutates_args=())
def _opaque_cast(
    handle: Tensor,
    dtype: torch.dtype,
    op: str,
    inputs: Sequence[Tensor],
    rows: bool,
    columns: bool,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`cast` as one node of a compiled graph. Outputs may be neither None nor aliases of inputs."""
    result = cast(Site.of(handle), op, *inputs, rows=rows, columns=columns, scale=scale)
    by_rows, by_columns = (inputs[0].new_empty(0, dtype=dtype) if x is None else x for x in result[:2])
    return by_rows, by_columns, result.scale if scale is None else scale.clone()


@_opaque_cast.register_fake
def _(
    handle: Tensor,
    dtype: torch.dtype,
    op: str,
    inputs: Sequence[Tensor],
    rows: bool,
    columns: bool,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    first, (height, width) = inputs[0], shape_of(op, inputs)
    return (
        empty_codes(first, height, width, dtype) if rows else first.new_empty(0, dtype=dtype),
        empty_codes(first, width, height, dtype) if columns else first.new_empty(0, dtype=dtype),
        first.new_empty((), dtype=torch.float32),
    )
