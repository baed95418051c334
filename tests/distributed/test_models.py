"""Real architectures, unchanged, give the same losses in stage 3 as under DDP."""

import pytest
import torch
import transformers

from fp8lightning import FP8Precision
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import Llama, fit, strategy_for

SMALL = {"vocab_size": 17, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}


def gpt2(module):
    module.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL, n_positions=8))


def t5(module):
    config = transformers.T5Config(**SMALL, d_ff=48, d_kv=16, num_decoder_layers=2, decoder_start_token_id=0)
    module.model = transformers.T5ForConditionalGeneration(config)


def mixtral(module):
    config = transformers.MixtralConfig(**SMALL, intermediate_size=48, num_key_value_heads=1, use_cache=False)
    module.model = transformers.MixtralForCausalLM(config)


def lora_on_bf16(module):
    from peft import LoraConfig, get_peft_model

    module.model = get_peft_model(module.model.bfloat16(), LoraConfig(target_modules=["q_proj", "lm_head"]))


def recomputed(module):
    module.model.activation_checkpointing_enable()


def compiled(module):
    for block in module.model.model.layers:
        block.compile(backend="eager")


def losses_in(stages, change):
    results = []
    for stage in stages:
        module = Llama()
        change(module)
        fit(module, strategy_for(stage), plugins=[FP8Precision()])
        results.append(module.losses)
    return results


@pytest.mark.parametrize("change", [gpt2, t5, mixtral, lora_on_bf16, recomputed, compiled])
def test_stage_3_gives_ddps_losses(change):
    ddp, sharded = on_ranks(2, losses_in, (0, 3), change)[0]
    assert sharded == ddp and torch.tensor(ddp).isfinite().all()
