"""A fault of the machine is reported as one, and never blamed on the model or the export."""

import errno
from unittest.mock import patch

import pytest
import torch

NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("place", "fault", "advice", "saved"),
    [
        ("modelopt.torch.quantization.quantize", NO_MEMORY, "more GPUs", False),
        ("clusterq_ptq.sources.layer_calls.LayerCalls.record", NO_MEMORY, "more GPUs", False),
        ("clusterq_ptq.sources.layer_calls.Batch.through", NO_MEMORY, "--batch-size", False),
        ("clusterq_ptq.validation.verify.Verifier.check_files", NO_MEMORY, "--no-verify", True),
        ("clusterq_ptq.validation.verify.Verifier.check_layer", NO_MEMORY, "--no-eval", True),
        ("clusterq_ptq.validation.export.Export.decode", RuntimeError("CUDA error: ECC"), "ECC", True),
        ("clusterq_ptq.validation.head.Head.log_probabilities", NO_MEMORY, "--no-eval", True),
    ],
)
def test_a_device_fault_ends_the_job_with_advice_that_keeps_the_save(job, place, fault, advice, saved):
    with patch(place, side_effect=fault):
        run = job().here()
    message = run.events()[-1].get("message", "")
    assert run.status == 1
    assert message.removeprefix("RuntimeError: ").startswith(str(fault))
    assert advice in message
    assert ("--batch-size" in message) == (advice == "--batch-size")
    if saved:
        assert run.again("--no-verify", "--no-eval").here().report["calibration"]["resumed_layers"] == 3


def test_a_file_system_fault_does_not_reject_the_export(job, refused):
    from clusterq_ptq.storage import checkpoint

    def safe_open(path, *args, real=checkpoint.safe_open):
        if path.with_name("hf_quant_config.json").exists():
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *args)

    run = job("--no-eval")
    with patch.object(checkpoint, "safe_open", safe_open):
        assert "Stale file handle. Check that node's file system" in refused(run, status=1)
    assert run.again().here().report["calibration"]["resumed_layers"] == 3
