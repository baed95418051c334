"""The program trains, weighs every token alike, logs, and exports."""

import csv
import traceback
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, masking_utils

from fp8lightning.app import export
from fp8lightning.app.configs import compose
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.errors import UserError
from fp8lightning.app.model import build_model, load_config
from fp8lightning.app.tokenizer import byte_tokenizer, load_tokenizer
from tests.app.program import (
    SMALL,
    SMALL_DATA,
    assert_same_weights,
    command,
    downloaded,
    execute,
    last_wins,
    losses,
    run,
    summary,
    wandb_records,
    weights,
    write_pairs,
    write_records,
    write_text,
)
from tests.kernel_harness import simulated_gpu


def test_the_default_job_learns_as_well_in_fp8_as_in_fp32():
    wide = run("fp32", "precision=fp32", "logger=none", "export=false", base=["recipe=cpu"])
    run("one", "precision=fp8", "strategy=fsdp", "logger=none", "export=false", base=["recipe=cpu"])
    execute(
        command("precision=fp8", "strategy=fsdp", "trainer.devices=2", "output_dir=two", base=["recipe=cpu"])
    )
    assert (wide["backend"], wide["fp8_layers"]) == ("none", 0)
    for ranks, result in enumerate(map(summary, ("one", "two")), start=1):
        assert (result["steps"], result["backend"], result["fp8_layers"], result["ranks"]) == (
            100,
            "native",
            14,
            ranks,
        )
        assert result["val_loss"] < 2.9
        assert result["val_loss"] == pytest.approx(wide["val_loss"], rel=0.02)
        assert result["tokens_per_s"] > 0 and result["peak_memory_bytes"] > 0
    assert_exported("two")


def assert_exported(output_dir, exported=None):
    model = AutoModelForCausalLM.from_pretrained(exported or Path(output_dir, "model"))
    trained = {key.removeprefix("model."): value for key, value in weights(output_dir).items()}
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)
    return model


def mean_over_targets(model, sequences):
    """With no batches and no padding."""
    total, count = 0, 0
    for tokens, labels in (map(torch.from_numpy, sequences[index]) for index in range(len(sequences))):
        logits = model(tokens[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
        count += int((labels[1:] >= 0).sum())
    return total / count


def test_the_loss_and_its_gradient_are_means_over_the_steps_targets():
    # One step, far short of data.batch_size, over micro-batches of unequal weight, some of them empty.
    options = [
        *write_pairs(),
        "precision=fp32",
        "optimizer=sgd",
        "trainer.gradient_clip_val=0",
        "schedule.warmup_steps=0",
    ]
    options += ["trainer.max_epochs=1", "data.batch_size=48", "data.micro_batch_size=2"]
    result = run("run", *options)

    settings = compose(last_wins([*SMALL, *options]))
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    model, data = build_model(settings, config), prepare_data(settings, tokenizer, config)
    loss = mean_over_targets(model, data.training)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert result["steps"] == 1
    assert result["train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert result["val_loss"] == pytest.approx(mean_over_targets(model, data.validation).item(), rel=1e-5)
    expected = {f"model.{key}": value for key, value in model.state_dict().items()}
    torch.testing.assert_close(weights("run"), expected, rtol=0, atol=1e-6)


def test_accumulation_recomputation_and_validation_change_nothing():
    options = [write_text(), "precision=fp32", "optimizer=sgd"]
    run("whole", *options)
    run(
        "parts",
        *options,
        "trainer.accumulate_grad_batches=3",
        "model.recompute=true",
        "validation.every_n_steps=3",
    )
    assert_same_weights("whole", "parts", 1e-6)
    assert list(losses("parts", "val_loss")) == [3, 4]


@pytest.mark.parametrize(
    "options",
    [
        "precision=bf16",
        "precision=fp8_lean",
        "precision=fp8_torchao",
        "precision.weight_dtype=bf16",
        "model.meta_init=true",
        "strategy=fsdp strategy.offload=true",
        "validation.tokens=0",
    ],
)
def test_other_configs_train_and_export(options):
    run("run", write_text(), "trainer.max_steps=6", "export=true", *options.split())
    assert losses("run")[6] < losses("run")[1] - 0.3
    assert_exported("run")


def test_offline_wandb_records_the_run_under_output_dir(tmp_path):
    run("run", write_text(), "logger=wandb", "trainer.max_steps=5", "optimizer.lr=0.01")
    ids, config, history = wandb_records("run")

    def logged(key):
        return {row["trainer/global_step"]: row[key] for row in history if key in row}

    assert len(set(ids)) == 1 and config["optimizer"]["lr"] == 0.01
    assert logged("train_loss") == losses("run")
    assert logged("val_loss") == {5: summary("run")["val_loss"]}
    assert list(logged("lr").values()) == pytest.approx([0.005, 0.01, 0.01, 0.0055, 0.001])
    for key in ("throughput/tokens_per_s", "throughput/model_tflops", "memory/peak_bytes"):
        assert list(logged(key)) == [1, 2, 3, 4, 5] and min(logged(key).values()) > 0
    assert {path.name for path in tmp_path.iterdir()} == {"run", "corpus.txt", "cache"}
    assert [path.name for path in Path("cache").iterdir()] == ["fp8lightning"]


def test_csv_and_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run("csv", write_text(), "logger=csv")
    with Path("csv/csv/version_0/metrics.csv").open() as file:
        logged = {
            int(row["step"]): float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]
        }
    assert logged == losses("csv")
    run("board", write_text(), "logger=tensorboard")
    events = EventAccumulator("board/tensorboard").Reload().Scalars("train_loss")
    assert {event.step: event.value for event in events} == pytest.approx(losses("board"))


class HostReads(TorchDispatchMode, Callback):
    """Where values are read out of tensors between two reports. On a GPU, each read would wait."""

    READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "item")

    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in self.READS:
            self.places.add("".join(traceback.format_stack(limit=4)[:-1]))
        return function(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            self.__enter__()
        if batch_idx == 6:
            self.__exit__(None, None, None)


def test_a_step_reads_nothing_back_from_the_device():
    reads = HostReads()
    with simulated_gpu(compile=False, interpret=False):  # the GPU's path, on which no op reads a value
        run(
            "run",
            *write_pairs(),
            "trainer.log_every_n_steps=10",
            "data.micro_batch_size=2",
            callbacks=[reads],
        )
    assert not reads.places, "\n".join(reads.places)


def test_attention_takes_sdpas_causal_path_with_no_mask():
    calls, search = [], masking_utils.find_packed_sequence_indices

    class Attention(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                calls.append((kwargs.get("attn_mask"), kwargs["is_causal"]))
            return function(*args, **kwargs or {})

    with Attention():
        run("run", *write_pairs(), "trainer.max_steps=1")
    assert calls and set(calls) == {(None, True)}
    assert masking_utils.find_packed_sequence_indices is search


@pytest.fixture
def gpt2_folder():
    config = GPT2Config(
        vocab_size=257, n_embd=64, n_layer=1, n_head=2, n_positions=64, bos_token_id=256, eos_token_id=256
    )
    AutoModelForCausalLM.from_config(config).save_pretrained("my.gpt2")
    byte_tokenizer().save_pretrained("my.gpt2")
    return "my.gpt2"


def test_a_pretrained_folder_is_fine_tuned_and_exported_with_its_ties(gpt2_folder):
    run("run", f"model={gpt2_folder}", *write_pairs(), "export=true", base=SMALL_DATA)
    model, before = assert_exported("run"), AutoModelForCausalLM.from_pretrained(gpt2_folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert 0 < (model.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3
    with chdir("run"):
        export.main([".", "../again"])
    assert_exported("run", "again")

    model.save_pretrained(gpt2_folder)
    with pytest.raises(UserError, match=r"the files of model\.name: changed"):
        run("run", f"model={gpt2_folder}", *write_pairs(), base=SMALL_DATA)


def test_lora_trains_only_adapters_and_exports_them_merged_and_apart(gpt2_folder):
    from peft import PeftModel

    run(
        "run",
        f"model={gpt2_folder}",
        *write_pairs(),
        "lora.rank=4",
        "optimizer.lr=1e-2",
        "export=true",
        base=SMALL_DATA,
    )
    base, merged = (AutoModelForCausalLM.from_pretrained(name) for name in (gpt2_folder, "run/model"))
    assert torch.equal(base.transformer.wte.weight, merged.transformer.wte.weight)
    tokens = torch.arange(20)[None]
    assert (merged(tokens).logits - base(tokens).logits).abs().max() > 0.01
    adapted = PeftModel.from_pretrained(base, "run/adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


def test_smollm2_is_fine_tuned_exported_loaded_and_answers():
    downloaded(name := "HuggingFaceTB/SmolLM2-135M")
    chats = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Purple."}] for n in range(8)
    ]
    options = [write_records("chats.jsonl", [{"messages": chat} for chat in chats]), "data.batch_size=2"]
    options += ["trainer.max_epochs=1", "schedule.warmup_steps=0", "optimizer.lr=3e-4", "validation.tokens=0"]
    result = run("run", f"model={name}", *options, base=["recipe=finetune", "logger=none"])
    assert result["fp8_layers"] == 210

    tokenizer, model = (
        AutoTokenizer.from_pretrained("run/model"),
        AutoModelForCausalLM.from_pretrained("run/model"),
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "Purple.<|endoftext|>"


@pytest.mark.gpu
def test_llama_1b_learns_real_text_on_a_gpu():
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    options = ["model=llama_1b", "data.seq_len=2048", "data.micro_batch_size=4", "output_dir=run"]
    execute(command("precision=fp8", "strategy=fsdp", *options, base=[]))
    assert summary("run")["fp8_layers"] == 112 and summary("run")["val_loss"] < 3.15
