"""Jobs on the sandbox whose two nodes share this machine's first GPU: the real driver, NVML and NCCL."""

import shutil
import subprocess
from pathlib import Path

import pytest

from clusterq.base.units import GIB, MIB
from payload.tiny_models import make_model
from support.cluster import clusterq_json, log_of, wait_for_state, wait_until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.torch,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a real GPU"),
]

TRAINER = Path(__file__).with_name("trainer.py")
STUCK_LINE = TRAINER.read_text().splitlines().index("        time.sleep(3600)  # the stuck line") + 1
TWO_NODES = ("-N2", "--gpus-per-node=1")


def train(trouble, timeout=600):
    shutil.copy(TRAINER, Path.cwd())
    return clusterq_json("submit", *TWO_NODES, "--", "python", "trainer.py", trouble, timeout)


def nvidia_smi(field):
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_top_shows_what_nvidia_smi_shows(sandbox):
    job = train("none")
    wait_until(lambda: "step 100 " in log_of(job))

    def busy_gpus():
        gpus = [gpu for node in clusterq_json("top", job["job_id"])["nodes"] for gpu in node["gpus"]]
        is_busy = [gpu["util_percent"] > 0 and gpu["memory_bytes"] > 8 * GIB for gpu in gpus]
        return is_busy == [True, True] and gpus

    for gpu in wait_until(busy_gpus):
        assert (gpu["index"], gpu["name"]) == (0, nvidia_smi("name"))
        assert gpu["memory_total_bytes"] / MIB == pytest.approx(int(nvidia_smi("memory.total")), abs=1)
        assert gpu["power_limit_watts"] == pytest.approx(float(nvidia_smi("enforced.power.limit")))
        assert 10 < gpu["power_watts"] < 1.2 * gpu["power_limit_watts"]
        assert gpu["temperature_celsius"] == pytest.approx(int(nvidia_smi("temperature.gpu")), abs=20)


def test_the_rank_that_nccl_waits_for_is_named(sandbox):
    job = train("hang", timeout=30)
    wait_until(lambda: len(list(Path(job["run_dir"]).glob("stacks/*/stall/*.json"))) == 2)
    wait_until(lambda: "step 29 " in log_of(job))
    odd = clusterq_json("stacks", job["job_id"])["groups"][0]
    assert (odd["ranks"], odd["odd"], odd["frames"][0]["line"]) == ([1], True, STUCK_LINE)

    wait_for_state(job["job_id"], "FAILED", seconds=240)
    found = clusterq_json("why", job["job_id"])
    assert (found["kind"], found["rank"]) == ("collective-timeout", 1)
    assert f"trainer.py:{STUCK_LINE} in next_batch" in found["summary"]


@pytest.mark.parametrize(("trouble", "kind"), [("memory", "cuda-oom"), ("index", "python-exception")])
def test_why_names_the_rank_that_cuda_stopped(sandbox, trouble, kind):
    job = train(trouble)
    wait_for_state(job["job_id"], "FAILED")
    found = clusterq_json("why", job["job_id"])
    assert (found["kind"], found["rank"]) == (kind, 1)


def test_the_comm_test_passes_over_nccl(sandbox):
    job = clusterq_json("submit", "--template=comm-test", *TWO_NODES, "--follow")
    assert "nccl" in log_of(job).lower()


def test_a_quantization_with_the_defaults_runs_on_two_nodes(sandbox, tmp_path):
    model = make_model("moe", tmp_path / "model")
    flags = [f"--model={model}", "--dataset=builtin_text", "--calib-size=16", "--seq-len=64"]
    job = clusterq_json("submit", *flags, *TWO_NODES, "--export-dir=out", "--follow")
    report = clusterq_json("report", job["job_id"])
    assert (report["world_size"], report["device_name"]) == (2, nvidia_smi("name"))
    assert report["verification"]["problems"] == []
    assert report["quality"]["kl"] <= report["quality"]["max_kl"]
