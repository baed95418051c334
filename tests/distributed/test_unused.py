"""Ranks that use different parameters get the right gradients, or an error. Never a wrong sum or a hang."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.distributed.ranks import RankFailedError, on_ranks
from tests.distributed.toys import (
    Block,
    Steps,
    Toy,
    fit,
    loader,
    rank,
    strategy_for,
    tokens,
    trained,
    trainer_for,
    update_error,
    weights,
)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.never = (nn.Linear(10, 10) for _ in range(3))

    def forward(self, x, side):
        return x + (self.left if side else self.right)(x)


class Branching(Steps):
    """The rank and the micro-batch choose experts of one size, and whole blocks to skip."""

    def __init__(self):
        # Weight decay tells a gradient of zero from none.
        super().__init__(lambda params: torch.optim.SGD(params, lr=0.1, weight_decay=0.1))
        torch.manual_seed(0)
        self.embed, self.head, self.late = nn.Embedding(17, 10), nn.Linear(10, 17), nn.Linear(10, 10)
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.blocks = nn.ModuleList([Experts(), Block(10, 7), Block(10, 7), Block(10, 7), Block(10, 7)])

    def loss(self, batch, who, micro):
        x = self.blocks[0](self.embed(batch[:, :-1]), who % 2)
        x = self.blocks[1 + who % 2](x)
        if (who + micro) % 3 == 0:
            x = self.blocks[3](x) * self.gain
        if who == 1 and micro == 1:  # first used in the last micro-batch, and on one rank
            x = self.late(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, rank(), batch_idx % 2)
        self.log("loss", loss, sync_dist=True)  # a collective while others may still be gathering
        return loss


def by_hand(ranks):
    model = Branching()
    optimizer = model.configure_optimizers()
    for step in tokens(3):
        optimizer.zero_grad()
        for who, share in enumerate(step.chunk(ranks)):
            for micro, batch in enumerate(share.chunk(2)):
                (model.loss(batch, who, micro) / (2 * ranks)).backward()
        optimizer.step()
    return weights(model)


def train_branching(cases):
    return [trained(Branching(), strategy_for(stage, **options), accumulate=2) for stage, options in cases]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_that_use_different_parameters_get_the_right_gradients(ranks):
    finds = {"find_unused_parameters": True}
    cases = [(0, finds), (0, finds | {"accumulate_dtype": torch.float16}), (1, {}), (2, {}), (3, {})]
    cases += [(3, {"replicas": ranks}), (1, {"offload": True})]
    wanted, start = by_hand(ranks), weights(Branching())
    for case, got in zip(cases, on_ranks(ranks, train_branching, cases)[-1], strict=True):
        assert update_error(got, wanted, start) < (2e-3 if "accumulate_dtype" in case[1] else 1e-4), case
        assert torch.equal(got["blocks.4.up.weight"], start["blocks.4.up.weight"]), case
        assert torch.equal(got["blocks.0.never.weight"], start["blocks.0.never.weight"]), case


def fail_under_ddp():
    model = Branching()
    with pytest.raises(RuntimeError, match=r"unused.*find_unused_parameters=True"):
        fit(model, strategy_for(0))
    return weights(model)


def test_ddp_names_the_option_before_it_takes_a_step():
    for got in on_ranks(2, fail_under_ddp):
        torch.testing.assert_close(got, weights(Branching()), rtol=0, atol=0)


class LeavesOneOut(Toy):
    def loss(self, batch):
        return super().loss(batch) if rank() == 0 else self.embed(batch).sum()


def leave_one_out():
    fit(LeavesOneOut(), strategy_for(0))


def test_ddp_fails_rather_than_hangs_when_only_one_rank_leaves_parameters_unused():
    with pytest.raises(RankFailedError, match=r"rank 1: [\s\S]*unused.*find_unused_parameters=True"):
        on_ranks(2, leave_one_out)


def predict_uneven_batches():
    batches = list(loader(3))[: 3 - rank() * 2]
    losses = trainer_for(strategy_for(3)).predict(Toy(), iter(batches))
    torch.testing.assert_close(losses, [Toy().loss(batch).detach() for batch in batches])


def test_a_rank_that_runs_out_of_batches_keeps_serving_its_shards():
    on_ranks(2, predict_uneven_batches)


class Revisits(Toy):
    """Runs blocks out of order and twice, recomputed in backward."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def loss(self, batch):
        x = self.embed(batch[:, :-1])
        for index in (2, 0, 1, 0):
            x = checkpoint(self.blocks[index], x, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(x * self.temperature).flatten(0, 1), batch[:, 1:].flatten())


def train_revisiting(reentrant):
    return [trained(Revisits(reentrant), strategy_for(s), accumulate=2) for s in (1, 2, 3)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_may_run_twice_out_of_order_and_be_recomputed(reentrant):
    wanted = trained(Revisits(reentrant))
    for got in on_ranks(2, train_revisiting, reentrant)[0]:
        assert update_error(got, wanted, weights(Toy())) < 1e-4


class InPlace(Toy):
    """Each block's output is a view that the next layer changes; and a penalty reads the blocks' shards."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(10, 7), nn.ReLU(inplace=True), nn.Linear(7, 10), nn.ReLU(True))

    def loss(self, batch):
        weight = self.blocks[0].weight
        penalty = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).square().sum()
        return super().loss(batch) + penalty / 10


def train_in_place():
    return [trained(InPlace(), strategy_for(stage), accumulate=2) for stage in (1, 2, 3)]


def test_outputs_may_be_changed_in_place_and_shards_penalized():
    for got in on_ranks(2, train_in_place)[0]:
        assert update_error(got, trained(InPlace()), weights(InPlace())) < 1e-4
