import os

import pytest


@pytest.fixture(autouse=True)
def _contained(tmp_path, monkeypatch):
    """Both libraries write into the working directory, and set environment variables."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
