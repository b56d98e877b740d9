from functools import partial

import pytest

from support.projects import Frozen


@pytest.fixture
def freeze(tmp_path):
    return partial(Frozen, tmp_path / "runs")


@pytest.fixture
def project(tmp_path):
    return tmp_path / "my 'project' $HOME"
