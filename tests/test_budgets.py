"""What a step may ask of one GPU, as `train.py plan` counts it. Lower a limit when a change earns it."""

from math import inf

import pytest

from fp8lightning.app.plan import plan

BF16_SUMS = "strategy.accumulate_dtype=bf16"
NO_CACHE = "precision.cache_weights=false"

# Overrides; sequences of 2048 tokens in a micro-batch, and micro-batches; the limits, in `FIGURES`' order.
FIGURES = ("GB outside matmuls", "launches", "peak GiB", "estimated ms")
BUDGETS = {
    "1b defaults": ("model=llama_1b", (8, 4), (360, 3400, 28, inf)),
    "1b fastest": (f"model=llama_1b precision=fp8_fast {BF16_SUMS}", (8, 4), (345, 3400, 27, inf)),
    "1b leanest": (f"model=llama_1b precision=fp8_lean {BF16_SUMS}", (8, 4), (475, 6098, 11.1, 880)),
    "1b plugin": (f"model=llama_1b precision.weight_dtype=fp32 {NO_CACHE}", (4, 8), (570, 7400, 24.2, inf)),
    "8b": (f"model=llama_8b precision=fp8_fast {NO_CACHE} {BF16_SUMS}", (2, 2), (320, 3900, 67, inf)),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_a_step_stays_within_its_budget(name):
    overrides, (size, count), limits = BUDGETS[name]
    batch = ["data.seq_len=2048", f"data.micro_batch_size={size}", f"data.batch_size={size * count}"]
    result = plan([*overrides.split(), *batch])
    counted = (
        result["gb_outside_matmuls"],
        result["launches"],
        result["peak_gib"],
        result["estimate"]["step_ms"],
    )
    rows = zip(FIGURES, counted, limits, strict=True)
    assert [f"{figure}: {value:.2f} > {limit}" for figure, value, limit in rows if value > limit] == []
