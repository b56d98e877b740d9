import os
import sys
import sysconfig
from pathlib import Path
from venv import create as create_venv

import pytest

from clusterq.telemetry.resources_reader import ResourcesReader
from payload.reader import relative_errors
from payload.tiny_models import make_model
from support.cluster import clusterq, clusterq_json, log_of, run_probe, wait_until
from support.nvml import build_nvml
from support.projects import edit_all, repository
from support.terminal import in_terminal

pytestmark = [pytest.mark.runtimes, pytest.mark.timeout(1800)]


@pytest.fixture
def modules(tools, torch_env, tmp_path, monkeypatch):
    """BASH_ENV is how sites give batch shells the `module` function."""
    (tmp_path / "modulefiles").mkdir()
    (tmp_path / "modulefiles/pytorch").write_text(f"#%Module\nprepend-path PATH {torch_env}/bin\n")
    monkeypatch.setenv("MODULEPATH", str(tmp_path / "modulefiles"))
    monkeypatch.setenv("BASH_ENV", str(next(tools.glob("**/init/bash"))))
    return ["--module=pytorch"]


@pytest.fixture
def conda(tools, torch_env, monkeypatch):
    monkeypatch.setenv("CONDA_EXE", str(tools / "bin/conda"))
    return [f"--conda={torch_env}"]


@pytest.fixture
def apptainer(sandbox, tools, image, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tools}/bin")
    # Without the home folder, the job sees only what clusterq mounts.
    monkeypatch.setenv("APPTAINER_NO_MOUNT", "home,tmp,cwd")
    monkeypatch.setenv("APPTAINER_SCRATCH", "/tmp")
    monkeypatch.setenv("APPTAINER_USERNS", "1")
    return [f"--image={image}", "--container-engine=apptainer", "--cache=cache"]


@pytest.fixture
def venv():
    return [f"--venv={sys.prefix}"]


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
@pytest.mark.parametrize("runtime", ["venv", "modules", "conda", "apptainer"])
def test_four_ranks_all_reduce(sandbox, request, torch_env, runtime, launcher):
    flags = [*request.getfixturevalue(runtime), "-N2", "--gpus-per-node=2", f"--launcher={launcher}"]
    text = "a b,$(touch pwned) `id` 'q' \"r\""
    _, ranks = run_probe(
        *flags, "--env=NCCL_DEBUG=WARN", f"--env=TEXT={text}", arguments=["--all-reduce", text]
    )
    assert [rank["sum"] for rank in ranks] == [10] * 4
    for rank in ranks:
        assert rank["prefix"] == (sys.prefix if runtime == "venv" else str(torch_env))
        assert (rank["env"]["NCCL_DEBUG"], rank["env"]["TEXT"], rank["argv"][1]) == ("WARN", text, text)
        assert ("IN_IMAGE" in rank["env"]) == (runtime == "apptainer")


@pytest.mark.parametrize(("runtime", "flag"), [("modules", "--module=absent"), ("conda", "--conda=absent")])
def test_a_failed_activation_fails_the_job(sandbox, request, runtime, flag):
    request.getfixturevalue(runtime)
    flags = [flag, "--launcher=srun", "--follow", "--force"]
    output = clusterq("submit", *flags, "--", "echo", "reached", status=1).stdout
    assert "absent" in output
    assert "reached" not in output


def test_a_venv_that_was_active_beside_a_module_is_used_again_from_another_shell(sandbox, modules, tmp_path):
    mine = tmp_path / "mine"
    create_venv(mine, symlinks=True)
    active = {"VIRTUAL_ENV": str(mine), "PATH": f"{mine}/bin:{os.environ['PATH']}"}
    command = ["--", "python", "-c", "import sys; print('in', sys.prefix)"]
    first = clusterq_json("submit", "--follow", "--launcher=srun", *modules, *command, env=active)
    again = clusterq_json("resubmit", first["job_id"], "--follow")
    assert f"in {mine}\n" in log_of(first)
    assert f"in {mine}\n" in log_of(again)


def test_a_quantization_in_an_image_that_lacks_modelopt(apptainer, image, wheels, tmp_path, tmp_path_factory):
    assert not list(image.glob("**/site-packages/modelopt"))
    model, results = tmp_path_factory.mktemp("models") / "tiny", tmp_path_factory.mktemp("results")
    make_model("llama", model)
    flags = [f"--model={model}", "--dataset=builtin", "--calib-size=8", "--seq-len=32", "--device=cpu", "-N2"]
    flags.append("--recipe=nvfp4")
    first = clusterq_json(
        "submit",
        *apptainer,
        *flags,
        f"--wheels={wheels}",
        f"--export-dir={results}/new/out",
        "--follow",
        timeout=900,
    )
    assert max(relative_errors(results / "new/out", model).values()) < 0.12
    assert log_of(first).count("clusterq: installing") == 1
    packages = Path(first["run_dir"], "packages")
    assert ((packages / "modelopt").exists(), (packages / "torch").exists()) == (True, False)

    second = clusterq_json("resubmit", first["job_id"], "--overwrite", "--follow")
    assert "clusterq: installing" not in log_of(second)


@pytest.fixture
def old_python(python_36):
    return [f"--setup=PATH={python_36}/bin:$PATH"]


@pytest.mark.parametrize("runtime", ["modules", "conda", "apptainer", "old_python"])
def test_the_agent_finds_every_rank(sandbox, request, runtime):
    flags = [*request.getfixturevalue(runtime), "-N2", "--gpus-per-node=2", "--launcher=srun"]
    flags += [f"--env={name}={value}" for name, value in build_nvml(Path("nvml").absolute()).items()]
    program = "import time; held = b'x' * 50 * 2**20; time.sleep(600)"
    job = clusterq_json("submit", *flags, "--", "python3", "-c", program)
    reader = ResourcesReader(Path(job["run_dir"], "resources"))
    wait_until(lambda: [rank.memory_bytes > 50 * 2**20 for rank in reader.latest().ranks] == [True] * 4)
    now = reader.latest()
    assert [[rank.rank for rank in node.ranks] for node in now.nodes] == [[0, 1], [2, 3]]
    assert [gpu.index for gpu in now.gpus] == [0, 1, 0, 1]


@pytest.mark.parametrize("runtime", ["modules", "conda", "apptainer", "privileged_apptainer"])
def test_a_shell_is_in_the_runtime_of_its_job_and_of_a_new_allocation(
    sandbox, request, torch_env, tmp_path, monkeypatch, runtime
):
    flags = request.getfixturevalue(runtime.removeprefix("privileged_"))
    if runtime == "privileged_apptainer":
        if os.getuid():
            pytest.skip("this Apptainer is not setuid, so only root runs it without a user namespace")
        monkeypatch.delenv("APPTAINER_USERNS")
        monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mounted").touch()
    flags += ["--env=NCCL_DEBUG=WARN", f"--mount={tmp_path}/data:/var/tmp:ro"]
    waits = ["--launcher=srun", "-N2", "--", "python", "-c", "import time; time.sleep(600)"]
    job = clusterq_json("submit", *flags, *waits)
    facts = "sys.prefix, os.getcwd(), *map(os.getenv, ['NCCL_DEBUG', 'IN_IMAGE', 'CUDA_VISIBLE_DEVICES'])"
    look = ["--", "python", "-c", f"import os, sys; print({facts}, os.path.exists('/var/tmp/mounted'))"]
    in_image = "apptainer" in runtime
    wanted = f"{torch_env} {tmp_path} WARN {'yes' if in_image else None} 0 {in_image}\n"
    assert clusterq("shell", job["job_id"], "--wait", "--node=1", *look).stdout == wanted
    with in_terminal("shell", job["job_id"], env={"HOME": str(tmp_path)}) as terminal:
        terminal.sees(r"\[job \d+ on")
        terminal.type("echo $(command -v python) $NCCL_DEBUG; exit 4\n")
        terminal.sees(f"{torch_env}/bin/python WARN")
        assert terminal.status() == 4
    clusterq("cancel", job["job_id"])
    assert clusterq("shell", *flags, *look).stdout == wanted


def test_accelerate_in_an_image_sees_its_config_and_forms_one_world(apptainer, tmp_path_factory):
    (config := tmp_path_factory.mktemp("configs") / "one.yaml").write_text("mixed_precision: bf16")
    # The image lacks accelerate, and gets it from this environment.
    packages = sysconfig.get_path("purelib")
    flags = [f"--mount={packages}", f"--env=PYTHONPATH={packages}", f"--launcher-flag=--config_file={config}"]
    _, ranks = run_probe(*apptainer, *flags, "-N2", "--launcher=accelerate", arguments=["--all-reduce"])
    for rank in ranks:
        assert (rank["sum"], rank["env"]["IN_IMAGE"]) == (3, "yes")
        assert rank["env"]["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert len(ranks) == 2


@pytest.mark.parametrize("runtime", ["apptainer", "modules", "old_python"])
def test_a_sweep_runs_its_frozen_code(sandbox, request, tmp_path, runtime):
    files = {"run.sh": "echo old\npython3 a.py $1\n", "a.py": "import b", "b.py": "print('old')"}
    project = repository(tmp_path / "project", files)
    flags = [*request.getfixturevalue(runtime), "--launcher=srun", "--directive=--hold", "-D", project]
    jobs = clusterq_json("submit", *flags, "--sweep=n=1,2", "--", "bash", "run.sh", "{n}")["jobs"]
    edit_all(project)
    for job in jobs:
        clusterq("release", job["job_id"])
    for job in jobs:
        wait_until(Path(job["run_dir"], "exit.json").exists)
        assert log_of(job).count("0: old") == 2, log_of(job)
    assert clusterq_json("code", jobs[1]["job_id"])["packages_seen_by"] == "job"
