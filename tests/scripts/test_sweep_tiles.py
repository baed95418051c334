import functools

import pytest
import torch

from fp8lightning.ops import dispatch
from fp8lightning.ops.dispatch import KernelTarget
from fp8lightning.ops.launch import CountingLauncher
from fp8lightning.ops.tiles import TILES, Tile
from scripts import sweep_tiles
from scripts.sweep_tiles import Result, Sizes
from tests.kernel_harness import simulated_gpu

SIZES = Sizes(batch=2, length=8, width=128, inner=64, heads=2, kv_heads=1, vocab=256)


def a_microsecond(work):
    work()
    return 1e-6


@pytest.mark.parametrize("entry", TILES)
def test_every_launch_of_an_entry_takes_the_candidate(entry):
    launches = []

    class Recorder(CountingLauncher):
        def __call__(self, name, kernel, grid, warps, *args, idle=False):
            launches.append(warps)

    before = dict(TILES)
    target = KernelTarget("cpu", functools.partial(Recorder, on_launch=None), checks=False)
    tile = Tile(*sweep_tiles.CANDIDATES[entry][0])._replace(warps=16)
    results = sweep_tiles.sweep(entry, [tile], [SIZES], target, a_microsecond)
    assert set(launches) == {16} and results[tile].gb_per_s[0] > 0
    assert before == TILES


def test_each_candidate_is_checked_and_a_wrong_one_cannot_win():
    right, wrong = Tile(1, 2048, 4), Tile(1, 1024, 8)
    with simulated_gpu(compile=False):

        class Miscompiling(dispatch._target.make_launcher):
            def __call__(self, name, kernel, grid, warps, *args):
                super().__call__(name, kernel, (1, 1, 1) if warps == wrong.warps else grid, warps, *args)

        target = KernelTarget("cpu", Miscompiling)
        results = sweep_tiles.sweep("accumulate", [right, wrong], [SIZES], target, a_microsecond)
    assert results[right].gb_per_s == [pytest.approx((256 * 128 * 6 + 4) / 1e3)]
    assert sweep_tiles.best_tile(results, wrong) == right
    assert "KernelMismatchError" in sweep_tiles.table("accumulate", results, ["tiny"])


def test_the_tables_tile_stays_unless_another_is_clearly_faster():
    now, other = Tile(1, 1, 1), Tile(2, 2, 2)
    for speeds, best in (([1005, 1005], now), ([990, 1100], other), ([1500, 600], now)):
        results = {now: Result([1000, 1000], 32, 0), other: Result(speeds, 32, 0)}
        assert sweep_tiles.best_tile(results, now) == best


def test_llama_sizes():
    assert sweep_tiles.llama_sizes("llama_8b", 2) == (2, 2048, 4096, 14336, 32, 8, 128256)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_says_that_it_needs_a_gpu(capsys):
    with pytest.raises(SystemExit):
        sweep_tiles.main([])
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_sweep_on_the_gpu(capsys):
    sweep_tiles.main(["--entries=rope", "--models=llama_125m", "--micro-batch=1"])
    printed = capsys.readouterr().out
    assert "Error" not in printed and '"rope": Tile(' in printed
