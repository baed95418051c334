"""Time and error of one linear layer's three matmuls, in bf16 and in each FP8 scheme.

    python scripts/matmul_benchmark.py runs/matmuls --model llama_8b
    python scripts/matmul_benchmark.py runs/matmuls --shapes 4096x1024x3000 --schemes bf16 native

Prints a table, and writes matmuls.csv and matmuls.png in the folder.
"""

import argparse
import contextlib
import copy
import csv
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.benchmark import Timer

from fp8lightning import convert
from fp8lightning.app.configs import compose
from fp8lightning.app.tables import markdown_table

aten = torch.ops.aten
Shape = tuple[int, int, int]  # tokens, inputs, outputs
SCHEMES: dict[str, dict[str, str]] = {
    "bf16": {"exclude": "*"},
    "native": {},
    "native-e4m3": {"grad_format": "e4m3"},
    **{
        f"torchao-{scaling}": {"backend": "torchao", "scaling": scaling}
        for scaling in ("tensorwise", "rowwise", "rowwise_with_gw_hp")
    },
    **{
        f"te-{scaling}": {"backend": "transformer_engine", "scaling": scaling}
        for scaling in ("current", "delayed", "block", "mxfp8")
    },
}


class MatmulRecorder(TorchDispatchMode):
    """Keeps each matmul with its operands, already cast, so that it can be run again alone."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # torchao's tensors come back here as plain ones
        call = partial(func, *args, **kwargs or {})
        if func.overloadpacket in (aten.mm, aten._scaled_mm, aten._scaled_mm_v2):
            self.calls.append(call)
        return call()


def llama_shapes(model: str, tokens: int) -> list[Shape]:
    config = compose([f"model={model}"]).model.config
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layers = (width, width + 2 * keys), (width, width), (width, 2 * inner), (inner, width)
    return [(tokens, *layer) for layer in (*layers, (width, config["vocab_size"]))]


def measure(shape: Shape, scheme: str, fast: bool, device: str, seconds: float) -> Iterator[dict[str, Any]]:
    tokens, inputs, outputs = shape
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(device):
        layer = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)
        x = torch.randn(tokens, inputs, dtype=torch.bfloat16, requires_grad=True)
        grad = torch.randn(tokens, outputs, dtype=torch.bfloat16)
    exact_layer, exact_x = copy.deepcopy(layer).float(), x.detach().float().requires_grad_()
    with contextlib.redirect_stdout(io.StringIO()):
        conversion = convert(layer, keep_ends=False, fast_accum="all" if fast else "none", **SCHEMES[scheme])

    def run() -> tuple[Tensor, ...]:
        with conversion.forward_context():
            y = layer(x)
        with conversion.backward_context():
            return y, *torch.autograd.grad(y, [x, layer.weight], grad)

    for _ in range(2):  # a step lets guessed and delayed scales settle
        run()
        torch.optim.SGD(layer.parameters()).step()
    exact_y = exact_layer(exact_x)
    exact = exact_y, *torch.autograd.grad(exact_y, [exact_x, exact_layer.weight], grad.float())
    errors = {
        f"{name} error": round(((got - want).norm() / want.norm()).item(), 5)
        for name, got, want in zip(("output", "input gradient", "weight gradient"), run(), exact, strict=True)
    }
    del exact, exact_y

    works: dict[str, Callable[[], object]] = {"included": run}
    with torch.compiler.set_stance("force_eager"), MatmulRecorder() as recorder:
        run()
    if recorder.calls:  # Transformer Engine multiplies outside torch
        works["excluded"] = torch.no_grad()(lambda: [call() for call in recorder.calls])
    for casts, work in works.items():
        timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
        median = timer.blocked_autorange(min_run_time=seconds).median
        yield {
            "shape": "x".join(map(str, shape)),
            "scheme": scheme,
            "fast accumulation": "on" if fast else "off",
            "casts": casts,
            "ms": float(f"{1e3 * median:.4g}"),
            "TFLOP/s": float(f"{6 * tokens * inputs * outputs / median / 1e12:.4g}"),
            **errors,
        }


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    bars = len(rows) // len(shapes)
    figure = Figure(figsize=(3 + 3 * len(shapes), 2 + 0.2 * bars), layout="constrained")
    for axes, shape in zip(
        figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0], shapes, strict=True
    ):
        for casts, colour in (("excluded", "lightgrey"), ("included", "tab:blue")):
            shown = [row for row in rows if (row["shape"], row["casts"]) == (shape, casts)]
            labels = [row["scheme"] + ", fast" * (row["fast accumulation"] == "on") for row in shown]
            axes.barh(labels, [row["TFLOP/s"] for row in shown], color=colour, label=f"casts {casts}")
        axes.set(title=shape, xlabel="TFLOP/s")
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"Forward and backward of tokens x inputs x outputs, on {title}")
    figure.savefig(path)


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not tokens x inputs x outputs, as in 4096x1024x3000")
    return int(match[1]), int(match[2]), int(match[3])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="llama_1b", choices=["llama_125m", "llama_1b", "llama_3b", "llama_8b"]
    )
    parser.add_argument("--tokens", type=int, default=8192, help="for the model's shapes")
    parser.add_argument("--shapes", nargs="+", type=parse_shape, help="in place of the model's")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU only emulates FP8")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. To see the errors alone, give --device cpu and small --shapes.")
    options.folder.mkdir(parents=True, exist_ok=True)

    cases = []
    for scheme in options.schemes:
        for fast in (False,) if scheme in ("bf16", "te-block") else (False, True):
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    convert(nn.Linear(16, 16, device=options.device), **SCHEMES[scheme])
            except (ImportError, RuntimeError) as lack:
                print(f"Left out {scheme}: {lack}")
                break
            cases.append((scheme, fast))
    if not cases:
        parser.error("none of these schemes runs here.")
    shapes = options.shapes or llama_shapes(options.model, options.tokens)
    rows = [
        row
        for shape in shapes
        for case in cases
        for row in measure(shape, *case, options.device, options.seconds)
    ]

    print(markdown_table(list(rows[0]), [list(row.values()) for row in rows]))
    with (options.folder / "matmuls.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "a CPU (emulated)"
    plot(rows, hardware, options.folder / "matmuls.png")


if __name__ == "__main__":
    main()
