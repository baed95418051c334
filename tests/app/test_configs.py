"""Every config and recipe builds, and every user error gets a short message."""

import itertools
import re
import shlex
import sys
from pathlib import Path

import hydra
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning.pytorch import Callback
from omegaconf import OmegaConf
from transformers import BertConfig

from fp8lightning.app.cli import COMMANDS
from fp8lightning.app.configs import CONF, compose, expand_model_names, find_options, find_recipes
from fp8lightning.app.errors import UserError
from fp8lightning.app.loggers import build_logger
from fp8lightning.app.model import build_model, load_config
from fp8lightning.app.module import build_optimizer
from fp8lightning.app.tokenizer import byte_tokenizer
from fp8lightning.app.trainer import build_trainer
from tests.app.program import ROOT, SMALL_DATA, TRAIN_PY, command, downloaded, execute, run, write_text

OPTIONS = [f"{group}={option}" for group, options in find_options().items() for option in options]
RECIPES = [f"recipe={name}" for name in find_recipes()]
BILLIONS = {"llama_125m": 0.127, "llama_1b": 1.236, "llama_3b": 3.213, "llama_8b": 8.030}


def jobs(overrides):
    """The overrides of each job of a sweep, whether the command line or a recipe asks for it."""
    words = [word for word in overrides if word.startswith("recipe=")]
    recipe = OmegaConf.load(find_recipes()[words[0].removeprefix("recipe=")]) if words else OmegaConf.create()
    swept = OmegaConf.select(recipe, "hydra.sweeper.params", default={})
    words = [*(f"{key}={values}" for key, values in swept.items()), *overrides]
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [override.input_line]
        for override in OverridesParser.create().parse_overrides(words)
    ]
    return list(itertools.product(*choices))


@pytest.mark.parametrize("choice", [*OPTIONS, *RECIPES])
def test_every_option_and_recipe_builds(choice):
    for job in jobs([choice, "data.path=corpus.jsonl", "trainer.accelerator=cpu"]):
        settings = compose(
            [*job, *["model.name=HuggingFaceTB/SmolLM2-135M"] * (choice == "model=pretrained")]
        )
        if settings.precision.get("backend") == "transformer_engine":
            settings.precision["backend"] = "native"  # the rest of the config needs no CUDA
        name = settings.data.tokenizer or settings.model.name
        tokenizer = downloaded(name) if name else byte_tokenizer()
        config = load_config(settings, tokenizer)
        settings.model.name = None  # its shape will do
        model = build_model(settings, config, device="meta")
        optimizer = build_optimizer(settings, list(model.parameters()))
        trainer = build_trainer(settings)
        assert (build_logger(settings, "id") is None) == (choice == "logger=none")
        assert optimizer.defaults["lr"] == settings.optimizer["lr"]
        capacity = trainer.accumulate_grad_batches * trainer.world_size * settings.data.micro_batch_size
        assert capacity >= settings.data.batch_size
        if billions := BILLIONS.get(choice.removeprefix("model=")):
            assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.001)


def documented_commands():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for line in re.findall(r"python train\.py( [^`\n]*)", text):
            words = shlex.split(line, comments=True)
            if words and words[0] not in COMMANDS and not {"--help", "--recipes"} & set(words):
                yield pytest.param([word for word in words if "=" in word], id=f"{page.name}:{line.strip()}")


@pytest.mark.parametrize("overrides", list(documented_commands()))
def test_documented_commands_compose(overrides):
    for job in jobs(overrides):
        assert compose(job).trainer["devices"]


def test_help_lists_groups_and_recipes_without_importing_torch():
    Path("mine").mkdir()
    Path("mine/quick.yaml").write_text("# Three steps.\ntrainer: {max_steps: 3}\n")
    output = execute([sys.executable, "-X", "importtime", *TRAIN_PY[1:], "--recipes", "mine", "--help"])
    assert re.search(r"quick +Three steps", output)
    assert all(choice.partition("=")[2] in output for choice in [*OPTIONS, *RECIPES])
    assert not re.search(r"\| +(torch|transformers|lightning|wandb|numpy)\b", output)


def test_a_users_recipe_can_build_on_ours_and_is_checked():
    Path("mine").mkdir()
    Path("mine/a.YML").write_bytes(b"\xef\xbb\xbfdefaults: [lora, _self_]\r\nlora: {rank: 2}\r\n")
    Path("mine/b.yaml").write_text("data: {seqlen: 8}")
    settings = compose(["recipe=a", "data.path=x", "model=some/model", "seed=3"], [Path("mine")])
    assert (settings.lora.rank, settings.data.format, settings.model.name, settings.seed) == (
        2,
        "chat",
        "some/model",
        3,
    )
    with pytest.raises(UserError, match=r"data.seqlen is not a setting. Did you mean seq_len\?"):
        compose(["recipe=b"], [Path("mine")])


def test_models_by_name_folder_and_option_share_a_sweep():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        sweep = jobs([expand_model_names("model=tiny,gpt2,a/b-1.5B,'./my model'")])
        names = [hydra.compose("train", list(job)).model.name for job in sweep]
    assert names == [None, "gpt2", "a/b-1.5B", "./my model"]


def test_slurm_is_one_override_away():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("train", ["hydra/launcher=submitit_slurm"], return_hydra_config=True)
    assert config.hydra.launcher._target_.endswith("SlurmLauncher")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
        ("precision=fp9", "fp8_torchao"),
        ("model=llama_2b", "llama_1b"),
        ("trainer.max_step=3", "max_step"),
        ("data.seq_len=long", "data.seq_len: Value 'long'"),
        ("schedule.decay=cosin", "Choose from: cosine, linear, constant"),
        ("trainer.devices=two", "must be a count"),
        (f"output_dir={ROOT}/train.py/run", "Cannot make output_dir"),
        ("data=chat", "give data.path"),
        ("data.seq_len=9000", "Use data.seq_len=8192 or less"),
    ],
)
def test_user_errors_end_without_a_traceback_or_any_work(override, message):
    output = execute(command(override), status=2 if override.startswith("output_dir") else 1)
    assert message in output and "Traceback" not in output and len(output.splitlines()) < 25
    assert not Path("cache/fp8lightning").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("precision.backend=natve", "precision: .*torchao"),
        ("precision.weight_dtype=int8", "Choose from: auto, fp32"),
        ("strategy.reduce_dtype=bf8", "strategy: .*'bf16'"),
        ("optimizer.lr=fast", "optimizer.lr"),
        ("+trainer.profilr=simple", "trainer: .*profilr"),
        ("+trainer.precision=bf16-mixed", "Use precision="),
        ("+model.config.hiden_size=8", "Did you mean hidden_size"),
        ("model.config.vocab_size=100", "model.config.vocab_size=null"),
        ("model.config.num_key_value_heads=3", "num_key_value_heads"),
        ("data.tokenizer=./nowhere/at/all", "Cannot load the tokenizer"),
        ("trainer.max_steps=-1", "trainer.max_steps or trainer.max_epochs"),
    ],
)
def test_settings_are_refused_before_tokenizing(override, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        run("run", override)
    assert not Path("cache/fp8lightning").exists()


def test_a_model_that_sees_ahead_or_has_another_tokenizer_is_refused():
    BertConfig().save_pretrained("bert")
    with pytest.raises(UserError, match="not a causal language model"):
        run("run", "model=./bert", "data.tokenizer=bytes", base=SMALL_DATA)
    downloaded(name := "HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(UserError, match=r"Set data\.tokenizer=null"):
        run("run", f"model={name}", "data.tokenizer=bytes", base=SMALL_DATA)


def test_running_out_of_memory_names_the_fix():
    class Greedy(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            torch.empty(2**58, dtype=torch.uint8, device=module.device)

    with pytest.raises(UserError, match=r"Out of memory\. Lower data\.micro_batch_size"):
        run("run", write_text(), callbacks=[Greedy()])
