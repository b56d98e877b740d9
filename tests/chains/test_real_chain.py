"""The bundled chain with real programs: a LoRA fine-tune, its quantization, and lm-eval."""

import json
import shutil
from pathlib import Path

import pytest

from launch.test_export_jobs import write_task
from payload.tiny_models import make_model
from support.cluster import clusterq, clusterq_json, log_of, wait_for_state


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_fine_tune_is_quantized_and_evaluated(sandbox, tmp_path):
    base = make_model("llama", tmp_path / "base")
    write_task(tmp_path / "tasks")
    shutil.copy(Path(__file__).with_name("fine_tune.py"), tmp_path)
    small = [
        "--recipe=w4a16",
        "--method=max",
        "--dataset=builtin",
        "--calib-size=4",
        "--seq-len=24",
        "--no-eval",
    ]
    own_task = ["--set=stages.evaluate.tasks=sums", "--set=include_path=tasks"]
    command = ["fine_tune.py", "--model_name_or_path", "base", "--output_dir", "{output}"]
    flags = ["--template=train-quantize-evaluate", "--device=cpu", *small, *own_task]
    submitted = clusterq_json("submit", *flags, "--", *command, "--typo")
    train, quantize, evaluate = submitted["jobs"]
    assert any(f"sized by {base}" in finding["message"] for finding in submitted["findings"])

    wait_for_state(train["job_id"], "FAILED", seconds=600)
    clusterq("resubmit", "train", "--output-path=adapter", "--", *command)
    assert wait_for_state(quantize["job_id"], "COMPLETED", "FAILED", seconds=600) == "COMPLETED", log_of(
        quantize
    )
    assert wait_for_state(evaluate["job_id"], "COMPLETED", "FAILED", seconds=900) == "COMPLETED", log_of(
        evaluate
    )

    assert f"The adapter is merged into {base}" in log_of(quantize)
    evaluation = json.loads(Path(evaluate["run_dir"], "evaluation.json").read_text())
    assert (evaluation["model"], evaluation["source"]) == (quantize["output"], str(base))
    assert f'adapter = "{tmp_path}/adapter"' in Path(evaluate["run_dir"], "plan.toml").read_text()
    _, brier = evaluation["scores"]
    assert 0 < abs(brier["export"] - brier["source"]) < 0.2
