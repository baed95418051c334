"""Finding blocks, and filling a model that was built on the meta device."""

import gc

import pytest
import torch
from torch import nn

from fp8lightning import FP8Precision
from fp8lightning.backends.blocks import find_blocks
from fp8lightning.distributed.materialize import materialize_unsharded
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import (
    STAGES,
    Block,
    Llama,
    Toy,
    assert_same,
    fit,
    loader,
    rank,
    strategy_for,
    trainer_for,
    weights,
)


def names_of(model, blocks=None):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in find_blocks(model, blocks)]


def test_blocks_are_found_without_help():
    assert names_of(Llama()) == ["model.model.layers.0", "model.model.layers.1"]
    transformer = nn.Transformer(8, 2, 1, 2, 8, batch_first=True)
    assert names_of(transformer) == ["encoder.layers.0", "decoder.layers.0", "decoder.layers.1"]
    wrapped = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Sequential(Block(8, 8), Block(8, 8)))
    assert names_of(wrapped) == ["0", "2.0", "2.1"]
    assert names_of(nn.ModuleDict({"embed": nn.Embedding(2, 2), "h": nn.ModuleList([Block(2, 2)])})) == [
        "h.0"
    ]
    assert names_of(nn.ModuleList([nn.ModuleList([Block(2, 2), Block(2, 2)])])) == ["0.0", "0.1"]


def test_blocks_can_be_named_and_never_split_a_tie():
    model = Toy()
    assert names_of(model, [Block]) == names_of(model, ["Block"]) == names_of(model, ["blocks.*"])
    assert names_of(model, ["head", "blocks.?.up"]) == ["blocks.0.up", "blocks.1.up", "blocks.2.up"]
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks.append(model.blocks[1])
    assert names_of(model) == ["blocks.1"]


class BuiltLate(Llama):
    def __init__(self):
        super().__init__()
        self.model = None

    def configure_model(self):
        if self.model is None:
            with torch.device("meta"):
                self.model = Llama(seed=rank(), tie_word_embeddings=True, num_hidden_layers=4).model


def most_whole_layers_at_once(model):
    """Counts the unsharded, real gate matrices each time that a module is initialized."""
    counts, initialize = [], model.model.model._init_weights

    def counting(module):
        if isinstance(module, nn.Linear) and module.out_features == 80 and not counts[4:]:
            real = [t for t in gc.get_objects() if type(t) is nn.Parameter and not t.is_meta]
            counts.append(sum(t.shape == (80, 64) for t in real))
        initialize(module)

    model.model.model._init_weights = counting
    return counts


def fill_under_each_stage():
    results = []
    for stage in reversed(STAGES):
        model = BuiltLate()
        trainer = trainer_for(strategy_for(stage), plugins=[FP8Precision(weight_dtype=torch.bfloat16)])
        trainer.validate(model, loader(1), verbose=False)
        inner = model.model
        assert inner.lm_head.weight is inner.model.embed_tokens.weight
        assert inner.lm_head.weight.dtype == torch.bfloat16
        results.append(weights(model) | {"rope": inner.model.rotary_emb.inv_freq})
        trainer.fit(model, loader(1))
    return results


def test_a_meta_model_gets_the_same_weights_on_any_ranks_and_stage():
    results = [result for ranks in (1, 3) for result in on_ranks(ranks, fill_under_each_stage)[-1]]
    first = results[0]
    assert_same(first["rope"], Llama().model.model.rotary_emb.inv_freq)
    assert first["model.model.layers.3.mlp.up_proj.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert first["model.model.norm.weight"].eq(1).all()
    assert not torch.equal(*(first[f"model.model.layers.{i}.mlp.up_proj.weight"] for i in (0, 1)))
    for result in results:
        assert_same(result, first)


def fill_and_count():
    model = BuiltLate()
    model.configure_model()
    gc.collect()
    counts = most_whole_layers_at_once(model)
    fit(model, strategy_for(3), steps=1)
    return counts


def test_only_one_block_is_ever_whole_while_filling():
    assert on_ranks(2, fill_and_count)[0] == [2] * 5  # its gate and up


def test_real_weights_beside_meta_ones_are_left_alone():
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)  # its own initializer goes over every weight
    before = weights(model)
    model.encoder.layers[0].linear1 = nn.Linear(8, 8, device="meta")
    materialize_unsharded(model, torch.device("cpu"))
    changed = [key for key, value in weights(model).items() if not torch.equal(value, before[key])]
    assert changed == ["encoder.layers.0.linear1.weight", "encoder.layers.0.linear1.bias"]


def test_a_weight_that_nothing_initializes_is_an_error_unless_a_checkpoint_has_it(tmp_path):
    def on_meta():
        trainer = trainer_for(strategy_for(3))
        with trainer.init_module(empty_init=True):
            return trainer, Toy()

    trainer, model = on_meta()
    with pytest.raises(ValueError, match=r"temperature is on the meta device.*reset_parameters"):
        trainer.fit(model, loader(1))
    saved = Toy()
    fit(saved).save_checkpoint(tmp_path / "toy.ckpt")
    trainer, model = on_meta()
    trainer.test(model, loader(1), ckpt_path=tmp_path / "toy.ckpt", verbose=False)
    assert_same(weights(model), weights(saved))
