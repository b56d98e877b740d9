"""The communication test opens everything that a job needs."""

import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from clusterq_ptq import comm_test


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.argv", ["comm_test"])
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # opening a group replaces it
    monkeypatch.setattr(comm_test, "choose_device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(comm_test, "roll_call", lambda *_: dist.HashStore())


def test_it_opens_gloo_and_measures_over_nccl(as_on_a_gpu):
    opened = []

    def measure(device, group, *_):
        opened.extend([dist.get_backend(), group])

    with (
        patch.object(dist, "new_group", lambda backend, timeout: backend),
        patch.object(comm_test, "measure", measure),
    ):
        comm_test.main()
    assert opened == ["gloo", "nccl"]


def test_a_wrong_interface_for_gloo_fails_it(as_on_a_gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(SystemExit, match=r"over gloo: .*absent0.*Set GLOO_SOCKET_IFNAME"):
        comm_test.main()
