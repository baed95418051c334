import warnings

import pytest


@pytest.fixture(autouse=True)
def _own_folder_and_token_cache(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)  # downloaded models stay in the user's cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_deprecated_calls():
    """Hugging Face's libraries often attribute a deprecation to themselves, and not to their caller."""
    warnings.filterwarnings("error", category=FutureWarning, module="transformers|peft|datasets")
