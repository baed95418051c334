import csv

import pytest
import torch

from fp8lightning import convert
from fp8lightning.app.planning.counter import counting
from scripts import matmul_benchmark


def test_every_scheme_is_timed_with_and_without_casts_and_its_error_measured(tmp_path, capsys):
    schemes = ["bf16", "native", "native-e4m3", "torchao-rowwise_with_gw_hp", "te-current"]
    arguments = ["--device=cpu", "--seconds=0.001", "--shapes", "40x50x70", "--schemes", *schemes]
    matmul_benchmark.main([str(tmp_path), *arguments])
    with (tmp_path / "matmuls.csv").open() as file:
        rows = {(row["scheme"], row["fast accumulation"], row["casts"]): row for row in csv.DictReader(file)}
    assert len(rows) == 2 + 3 * 4 and "Left out te-current" in capsys.readouterr().out
    bf16, e5m2, e4m3, wide = (float(rows[s, "off", "included"]["weight gradient error"]) for s in schemes[:4])
    assert bf16 == wide < 0.004 and 0.03 < e4m3 < e5m2 < 0.07
    for row in rows.values():
        assert float(row["TFLOP/s"]) * float(row["ms"]) == pytest.approx(6 * 40 * 50 * 70 / 1e9, rel=0.01)
    assert (tmp_path / "matmuls.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_without_casts_just_the_three_matmuls_are_timed(backend):
    layer = torch.nn.Linear(16, 32, bias=False)
    convert(layer, backend=backend, keep_ends=False)
    with matmul_benchmark.MatmulRecorder() as recorder:
        layer(torch.randn(48, 16, requires_grad=True)).sum().backward()
    assert sorted(call().shape for call in recorder.calls) == [(32, 16), (48, 16), (48, 32)]


def test_the_gpus_matmuls_are_recorded_too():
    layer = torch.nn.Linear(16, 32, bias=False)
    convert(layer, keep_ends=False)
    with counting(), matmul_benchmark.MatmulRecorder() as recorder:
        layer(torch.randn(48, 16, requires_grad=True)).sum().backward()
    assert len(recorder.calls) == 3


def test_llama_shapes():
    layers = [shape[1:] for shape in matmul_benchmark.llama_shapes("llama_8b", 1)]
    assert layers == [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096), (4096, 128256)]
