"""Every stage, on any number of ranks, takes the step that one process would."""

import pytest
from torch import nn

from tests.distributed.ranks import on_ranks
from tests.distributed.toys import (
    STAGES,
    Toy,
    assert_same,
    rank,
    strategy_for,
    trained,
    update_error,
    weights,
)


def train_every_stage(stages, accumulations, **options):
    # Each rank starts from its own weights; rank 0's must win.
    return {
        (stage, accumulate): trained(
            Toy(seed=rank()), strategy_for(stage, **options), accumulate=accumulate, gradient_clip_val=0.5
        )
        for stage in stages
        for accumulate in accumulations
    }


@pytest.mark.parametrize(
    ("ranks", "stages", "accumulations", "options"),
    [
        (1, STAGES, (1, 4), {}),
        (2, STAGES, (1, 3), {}),
        (3, STAGES, (1, 2), {}),
        (4, (1, 2, 3), (1, 3), {"replicas": 2}),
        (2, (1, 3), (2,), {"replicas": 2}),
        (2, (1, 2, 3), (2,), {"static_graph": True}),
        (1, (3,), (2,), {"offload": True}),
        (4, (1, 2, 3), (3,), {"offload": True, "replicas": 2}),
        (2, (3,), (2,), {"blocks": nn.Linear}),
        (2, (3,), (2,), {"blocks": []}),
    ],
)
def test_clipped_sgd_gives_one_process_update(ranks, stages, accumulations, options):
    start, wanted = weights(Toy()), trained(Toy(), gradient_clip_val=0.5)
    assert update_error(trained(Toy()), wanted, start) > 0.1  # the clipping matters
    results = on_ranks(ranks, train_every_stage, stages, accumulations, **options)
    for case, got in results[0].items():
        assert update_error(got, wanted, start) < 1e-4, case
        assert_same(results[-1][case], got, case)
