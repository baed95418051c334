"""What goes on the wire: its dtype, its size, and its timing."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fp8lightning import FP8Precision
from fp8lightning.distributed.norm import global_norm
from fp8lightning.distributed.reduction import FP8, Reducer
from fp8lightning.distributed.sharding import shard_mesh
from fp8lightning.distributed.states import empty_on_host, split_like
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import (
    SGD,
    STAGES,
    Llama,
    Toy,
    assert_same,
    fit,
    rank,
    strategy_for,
    trained,
    weights,
    world,
)
from tests.distributed.traffic import Collective, Traffic, recorded

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
REDUCTIONS = ("all_reduce", "reduce_scatter", "all_to_all")
SHAPES = [(67, 33), (1, 5), (2,), (0, 4), (40, 3, 2)]


def gradients_on(who):
    generator = torch.Generator().manual_seed(who)
    return [torch.randn(shape, generator=generator) * 10.0 ** (-6 * i) for i, shape in enumerate(SHAPES)]


def check_means():
    wanted = [torch.stack(each).mean(0) for each in zip(*map(gradients_on, range(world())), strict=True)]
    results = {}
    for dtype, allowed in [(FP32, 1e-6), (FP16, 1e-3), (BF16, 1e-2), (FP8, 0.09)]:
        reducer, averaged = Reducer(dtype, dist.group.WORLD), gradients_on(rank())
        parts = [None] * world()
        dist.all_gather_object(parts, reducer.scatter_mean(averaged))
        reducer.average_(averaged)
        for got in ([torch.cat(rows) for rows in zip(*parts, strict=True)], averaged):
            for tensor, mean in zip(got, wanted, strict=True):
                assert (tensor - mean).double().norm() <= allowed * mean.double().norm(), (dtype, mean.shape)
        results[dtype] = averaged
        for bad in (torch.inf, torch.nan):
            poisoned = gradients_on(rank())
            poisoned[0][66, 3] = bad if rank() == 1 else 0
            reducer.average_(poisoned)
            assert not poisoned[0][66, 3].isfinite() and poisoned[1].isfinite().all(), (dtype, bad)
    return results


def test_means_are_right_for_any_shape_and_size_and_equal_on_all_ranks():
    first, *others = on_ranks(3, check_means)
    for other in others:
        assert_same(other, first)


def norms_of_mixed_gradients(replicas):
    mesh, wholes = shard_mesh(torch.device("cpu"), replicas), gradients_on(0)
    wholes[1] = torch.full((1, 5), 6e4, dtype=FP16)  # its squares overflow fp16, and most ranks hold none
    mixed = [split_like(empty_on_host(mesh, whole.shape, whole.dtype), whole) for whole in wholes[:-1]]
    norm = global_norm([*mixed, wholes[-1], torch.tensor(3e4)])
    torch.testing.assert_close(
        norm, torch.cat([w.float().flatten() for w in [*wholes, torch.tensor(3e4)]]).norm()
    )
    mixed[1].to_local().fill_(torch.inf)
    return norm, global_norm(mixed)


@pytest.mark.parametrize(("ranks", "replicas"), [(3, 1), (4, 2)])
def test_the_norm_is_global_and_shows_an_overflow_to_all(ranks, replicas):
    results = on_ranks(ranks, norms_of_mixed_gradients, replicas)
    assert all(norm == results[0][0] and not overflowed.isfinite() for norm, overflowed in results)


def check_reductions(stages, **options):
    for stage in stages:
        sent = {}
        for dtype in (FP32, BF16, FP16, FP8):
            model = Toy(width=64, inner=96).bfloat16()
            traffic = recorded(model, strategy_for(stage, reduce_dtype=dtype, **options), accumulate=3)
            kinds = [*REDUCTIONS, "all_gather"] if dtype == FP8 else REDUCTIONS
            # Weights are gathered as bf16, and fp16's scales are one fp32 for each parameter.
            mine = [
                c
                for c in traffic.collectives
                if c.kind in kinds and (c.kind, c.dtype) != ("all_gather", BF16)
            ]
            payloads = [c for c in mine if dtype != FP16 or (c.dtype, c.numel < 30) != (FP32, True)]
            assert {c.dtype for c in payloads} == {torch.uint8 if dtype == FP8 else dtype}, (stage, dtype)
            sent[dtype] = sum(c.sent_bytes for c in mine)

            before_last = traffic.events[: len(traffic.events) - traffic.events[::-1].index("micro-batch")]
            early = {event.kind for event in before_last if isinstance(event, Collective)} - {"all_gather"}
            scatter = {FP8: {"all_to_all"}, FP16: {"all_reduce", "reduce_scatter"}}.get(
                dtype, {"reduce_scatter"}
            )
            assert early == (scatter if stage >= 2 else set()), (stage, dtype)
        assert sent[FP32] == 2 * sent[BF16] and sent[FP16] < 1.01 * sent[BF16]
        assert 0.5 < sent[FP8] / sent[BF16] <= 0.55, (stage, sent)


@pytest.mark.parametrize(("ranks", "stages", "options"), [(2, STAGES, {}), (4, (1, 3), {"replicas": 2})])
def test_gradients_travel_in_the_dtype_asked_for_and_no_more_often_than_needed(ranks, stages, options):
    on_ranks(ranks, check_reductions, stages, **options)


def check_overlap():
    for stage in STAGES:
        model, traffic = Toy(), Traffic()
        for index, block in enumerate(model.blocks):
            block.down.register_full_backward_pre_hook(
                lambda *_, mark=index, t=traffic: t.events.append(mark)
            )
        # DDP learns the order of backward in its first step.
        model.on_train_batch_start = lambda *_, t=traffic: t.events.clear()
        with traffic:
            fit(model, strategy_for(stage, **{} if stage else {"bucket_cap_mb": 1e-4}), steps=2)
        order = [getattr(event, "kind", event) for event in traffic.events]
        assert set(order[order.index(2) : order.index(0)]) & set(REDUCTIONS), (stage, order)
        if stage == 3:  # the root, three blocks, and then the last block and already the one before it
            assert order[: order.index(2)].count("all_gather") == 6, order


def test_collectives_start_while_backward_has_blocks_left_to_compute():
    on_ranks(2, check_overlap)


class Awkward(Toy):
    """FP8 matrices with uneven and empty shards; two share a weight, and the head shares the embedding's."""

    def __init__(self):
        super().__init__(partial(SGD, lr=0.01), width=50, inner=70)
        self.blocks[0].down = nn.Sequential(nn.Linear(70, 50), nn.Linear(50, 50), nn.Linear(50, 50))
        self.blocks[0].down[2].weight = self.blocks[0].down[1].weight
        self.blocks[2].up.weight.data[-1, 0] = 3  # only the last rank sees this amax
        self.blocks[2].down.weight.data *= 1e-4


class Prying(Toy):
    """It reads one FP8 weight beside calling its layer, and a frozen one in place of calling it."""

    def __init__(self):
        super().__init__(partial(SGD, lr=0.01))
        self.uncalled = nn.Linear(8, 8).requires_grad_(False)

    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss + self.blocks[1].up.weight.square().sum() * self.uncalled.weight.square().mean()


def gather_both_ways(cases):
    for kind, stage, dtype, options in cases:
        results = []
        for fp8_gather in (True, False):
            model, plugin = kind(), FP8Precision(weight_dtype=dtype, keep_ends=False)
            plugin.guard.loss_scale.scale.fill_(1)
            strategy = strategy_for(stage, fp8_gather=fp8_gather, **options)
            results.append((trained(model, strategy, accumulate=2, plugins=[plugin]), model.losses))
            assert plugin.skipped_steps == 0
        assert_same(*results, (kind, stage, dtype))


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (3, [(Awkward, 3, FP32, {}), (Awkward, 1, FP16, {}), (Llama, 3, BF16, {}), (Llama, 2, FP32, {})]),
        (2, [(Prying, 2, FP32, {})]),
        (4, [(Awkward, 3, BF16, {"replicas": 2})]),
    ],
)
def test_gathering_fp8_gives_the_same_bits_as_gathering_wide(ranks, cases):
    on_ranks(ranks, gather_both_ways, cases)


def gathered_bytes():
    def sent(kind, **options):
        plugin = FP8Precision(weight_dtype=BF16, keep_ends=False)
        return recorded(kind(), strategy_for(1, **options), plugins=[plugin]).sent_bytes("all_gather")

    # One byte is saved on each element that is covered, half of which the other rank holds.
    return sent(Llama) / sent(Llama, fp8_gather=False), 2 * (sent(Awkward, fp8_gather=False) - sent(Awkward))


def test_the_fp8_gather_halves_the_bytes_of_all_but_the_embedding_tie():
    share, covered = on_ranks(2, gathered_bytes)[0]
    assert 0.5 < share <= 0.55
    assert covered == 4 * 70 * 50 + 50 * 50 + (2 * 50 + 50 * 1)  # the one-row matrix is padded to two


def train_fused_llama():
    results = []
    for stage in STAGES:
        model, plugin = Llama(tie_word_embeddings=True), FP8Precision()
        fit(model, strategy_for(stage), plugins=[plugin])
        assert all(block.obstacles() == (None, None) for block in model.model.model.layers)
        fit(model, strategy_for(stage), steps=1, plugins=[FP8Precision()])  # converts the sharded model again
        results.append((weights(model), model.losses))
    return results


def test_fused_layers_and_fp8_adam_give_the_same_bits_in_every_stage():
    ddp, *sharded = on_ranks(2, train_fused_llama)[0]
    for stage, got in enumerate(sharded, 1):
        assert_same(got, ddp, stage)
