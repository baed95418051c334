"""Weights, accumulator and wire each use the dtype that was asked for, in every combination."""

from functools import partial
from itertools import product

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from fp8lightning import FP8Precision
from fp8lightning.distributed.norm import gradients_of
from fp8lightning.distributed.reduction import FP8
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import (
    SGD,
    STAGES,
    Steps,
    Toy,
    assert_same,
    rank,
    strategy_for,
    trained,
    trainer_for,
    update_error,
    weights,
)

FP32, BF16, FP16 = HIGH_PRECISION_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Constant(Steps):
    """Each micro-batch is the gradient that it gives to each weight."""

    def __init__(self, dtype, count=1):
        super().__init__()
        self.vectors = nn.ParameterList(torch.zeros(5, dtype=dtype) for _ in range(count))

    def loss(self, batch):
        return sum((vector.float() * size).sum() for vector, size in zip(self.vectors, batch, strict=True))

    def training_step(self, batch):
        return self.loss(batch) * self.trainer.accumulate_grad_batches  # Lightning divides by it

    def on_before_optimizer_step(self, optimizer):
        self.seen = [
            g.full_tensor() if hasattr(g, "full_tensor") else g.clone() for g in gradients_of(optimizer)
        ]


def summed(stage, dtype, batches, **options):
    model = Constant(dtype, len(batches[0]))
    trainer_for(strategy_for(stage, **options), accumulate_grad_batches=len(batches)).fit(
        model, iter(batches)
    )
    return model.seen


def sum_unit_gradients(cases):
    wanted = {FP32: (300, FP32), BF16: (256, BF16), FP16: (300, FP32)}  # fp16 is unscaled into fp32
    for stage, accumulate in cases:
        (total,) = summed(stage, BF16, [[1.0]] * 300, accumulate_dtype=accumulate)
        assert_same(total, torch.full((5,), wanted[accumulate][0], dtype=wanted[accumulate][1]), stage)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, list(product([3], HIGH_PRECISION_DTYPES))),
        (2, [*product(STAGES, [FP32]), (0, FP16), (1, BF16), (3, BF16)]),
    ],
)
def test_300_unit_gradients_on_bf16_weights_sum_in_the_dtype_asked_for(ranks, cases):
    on_ranks(ranks, sum_unit_gradients, cases)


def sum_extremes(**options):
    sizes = [1e-8, 1e-30, 6e4, 1e30, 0.0]
    choices = [{"accumulate_dtype": FP16}, {"reduce_dtype": FP16}, {"reduce_dtype": FP8}]
    for stage, choice in product(STAGES[1:] if options else STAGES, choices):
        totals = summed(stage, FP32, [sizes] * 3, **choice, **options)
        wanted = [torch.full((5,), 3 * size) for size in sizes]
        rtol = 0.15 if FP8 in choice.values() else 2e-3
        torch.testing.assert_close(totals, wanted, rtol=rtol, atol=0, msg=f"{stage} {choice} {totals}")


@pytest.mark.parametrize(("ranks", "options"), [(3, {}), (4, {"replicas": 2, "offload": True})])
def test_narrow_dtypes_neither_overflow_nor_flush(ranks, options):
    on_ranks(ranks, sum_extremes, **options)


def start_of(dtype):
    return Toy(partial(torch.optim.SGD, lr=0.5), width=16).to(dtype)


def train_combinations(cases):
    run = {"steps": 1, "gradient_clip_val": 0.5, "accumulate": 3}
    results = []
    for stage, dtype, accumulate, reduce, with_plugin, options in cases:
        strategy = strategy_for(stage, accumulate_dtype=accumulate, reduce_dtype=reduce, **options)
        plugins = [FP8Precision(exclude=["*"])] if with_plugin else []
        for plugin in plugins:
            plugin.guard.loss_scale.scale.fill_(256)  # the default overflows fp16 until it has come down
        results.append(trained(start_of(dtype), strategy, plugins=plugins, **run))
    return results


DTYPES = list(product(HIGH_PRECISION_DTYPES, HIGH_PRECISION_DTYPES, (*HIGH_PRECISION_DTYPES, FP8)))
# Every triple of dtypes in every stage; the plugin and offload take turns. A third again with replicas.
TURNS = list(product((False, True), ({}, {"offload": True})))
ON_TWO = [
    (stage, *dtypes, plugin, options if stage else {})
    for stage in STAGES
    for index, dtypes in enumerate(DTYPES)
    for plugin, options in [TURNS[(index + index // 4 + stage) % 4]]
]
HYBRID = [
    (1 + index % 3, *dtypes, plugin, {"replicas": 2, **options})
    for index, dtypes in enumerate(DTYPES[::3])
    for plugin, options in [TURNS[(index + index // 4) % 4]]
]


@pytest.mark.parametrize(("ranks", "cases"), [(2, ON_TWO), (4, HYBRID)], ids=["two", "hybrid"])
def test_every_combination_takes_the_fp32_step(ranks, cases):
    wanted = {
        dtype: trained(start_of(dtype).float(), steps=1, gradient_clip_val=0.5)
        for dtype in HIGH_PRECISION_DTYPES
    }
    results = on_ranks(ranks, train_combinations, cases)
    for case, got, on_last_rank in zip(cases, results[0], results[-1], strict=True):
        dtypes = case[1:4]
        allowed = 0.06 if FP8 in dtypes else 0.02 if BF16 in dtypes else 3e-3 if FP16 in dtypes else 1e-5
        rounded = {key: value.to(case[1]).float() for key, value in wanted[case[1]].items()}
        if case[1] == BF16:  # a weight near a tie may round the other way
            allowed += 0.06
        assert update_error(got, rounded, weights(start_of(case[1]))) < allowed, case
        assert_same(on_last_rank, got, case)


OPTIMIZERS = [
    partial(getattr(torch.optim, name), lr=1e-2, foreach=foreach)
    for name, foreach in [
        ("Adadelta", True),
        ("Adagrad", False),
        ("Adam", True),
        ("Adamax", False),
        ("AdamW", False),
        ("ASGD", False),
        ("NAdam", True),
        ("RAdam", False),
        ("RMSprop", True),
        ("Rprop", False),
        ("SGD", True),
    ]
]


def train_with_each_optimizer(stage, dtype, **options):
    return [trained(Toy(optimizer).to(dtype), strategy_for(stage, **options)) for optimizer in OPTIMIZERS]


@pytest.mark.parametrize(("dtype", "options"), [(FP32, {}), (BF16, {"offload": True})])
def test_any_elementwise_optimizer_steps_shards_as_it_steps_whole_weights(dtype, options):
    whole = on_ranks(2, train_with_each_optimizer, 0, dtype)[0]
    sharded = on_ranks(2, train_with_each_optimizer, 3, dtype, **options)[0]
    for optimizer, got, wanted in zip(OPTIMIZERS, sharded, whole, strict=True):
        assert update_error(got, wanted, weights(Toy().to(dtype))) < 1e-4, optimizer


def train_under_lightning_precisions(stage):
    results = []
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    for precision in ("bf16-mixed", "bf16-true", "64-true", fp16):
        model, dtypes = Toy(), []
        model.blocks[1].down.register_full_backward_hook(lambda _, i, o, seen=dtypes: seen.append(o[0].dtype))
        choice = {"precision": precision} if isinstance(precision, str) else {"plugins": [precision]}
        results.append(
            (trained(model, strategy_for(stage), accumulate=2, gradient_clip_val=0.5, **choice), dtypes)
        )
    return results


def test_lightning_precisions_and_autocast_work_in_stage_3():
    ddp, sharded = (on_ranks(2, train_under_lightning_precisions, stage)[0] for stage in (0, 3))
    for (got, dtypes), (wanted, _), used in zip(sharded, ddp, (BF16, BF16, torch.float64, FP16), strict=True):
        assert set(dtypes) == {used}
        assert update_error(got, wanted, weights(Toy())) < 1e-2, used


class Overflows(Toy):
    def training_step(self, batch, batch_idx):
        # One entry of one weight, which the last rank's shard does not hold, in the first micro-batch.
        spike = torch.inf if rank() == 1 and batch_idx == 2 else 0.0
        return self.loss(batch) + self.embed.weight[0, 0] * spike

    def on_train_batch_end(self, *args):
        self.losses.append(
            self.trainer.strategy.full_state_dict().get("blocks.2.down.weight", torch.ones(())).clone()
        )


def overflow_on_one_rank():
    for stage, reduce in product(STAGES, (FP32, FP16, FP8)):
        model = Overflows(SGD)
        strategy = strategy_for(stage, reduce_dtype=reduce, accumulate_dtype=FP16 if stage % 2 else FP32)
        final = trained(model, strategy, accumulate=2, plugins=[FP8Precision()], gradient_clip_val=1.0)
        assert all(value.isfinite().all() for value in final.values()), (stage, reduce)
        if rank() == 0:
            first, skipped, third = model.losses[1::2]
            assert torch.equal(first, skipped) and not torch.equal(skipped, third), (stage, reduce)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    on_ranks(2, overflow_on_one_rank)
