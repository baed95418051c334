import os

import pytest

from fp8lightning.app.launch import set_library_defaults

set_library_defaults()


@pytest.fixture(autouse=True)
def _private_environment(tmp_path, monkeypatch):
    """Each test has its own folder and token cache. Downloaded models stay in the user's cache."""
    from huggingface_hub.constants import HF_HOME

    before = dict(os.environ)
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)
