from functools import partial

import pytest

from support.projects import Frozen


@pytest.fixture
def freeze(tmp_path, monkeypatch):
    # The quick tier's guard is on it, and would have this repository frozen as a library.
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return partial(Frozen, tmp_path / "runs")


@pytest.fixture
def project(tmp_path):
    return tmp_path / "my 'project' $HOME"
