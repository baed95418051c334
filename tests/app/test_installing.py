"""The program works when it is installed, away from the checkout."""

import os
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest

from fp8lightning.app.configs import find_options, find_recipes
from tests.app.program import ROOT, SMALL, execute, summary, write_text

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def source():
    for name in ("fp8lightning", "conf", "recipes"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")):
        shutil.copy(file, "source")
    return Path("source").absolute()


def install(what):
    """Into a new environment that borrows this one's libraries, but not its link to the checkout."""
    execute([sys.executable, "-m", "venv", "--without-pip", "env"])
    python = Path("env/bin/python").absolute()
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    os.environ.pop("PYTHONPATH", None)
    execute([python, *PIP[1:], "install", "--ignore-installed", *OFFLINE, what])
    assert str(packages.absolute()) in execute([python, "-c", "import fp8lightning; print(fp8lightning)"])
    return python


def test_the_wheel_holds_everything_and_trains(source):
    files = {path.relative_to(source) for path in source.glob("*/**/*") if path.is_file()}
    execute(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source]
    )  # by way of the sdist
    [wheel] = Path("dist").glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert not {str(file) for file in files if not {str(file), f"fp8lightning/{file}"} & packed}

    python = install(wheel)
    shutil.rmtree(source)
    listing = execute([python, "-m", "fp8lightning", "--help"])
    options = [option for group in find_options().values() for option in group]
    assert all(name in listing for name in [*options, *find_recipes()])
    Path("mine").mkdir()
    Path("mine/wide.yaml").write_text("defaults:\n  - override /precision: fp8_fast\n")
    script = python.with_name("fp8lightning")
    execute(
        [script, "--recipes", "mine", "recipe=wide", "strategy=fsdp", *SMALL, write_text(), "output_dir=run"]
    )
    assert summary("run")["fp8_layers"] == 8


def test_an_install_from_git_trains(source):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        execute([*git, *words])
    python = install(f"git+{source.as_uri()}")
    execute([python, "-m", "fp8lightning", "recipe=cpu", *SMALL, write_text(), "output_dir=run"])
    assert summary("run")["fp8_layers"] == 7
