"""What is refused before the queue for a launcher, and what its helper decides on the node."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from clusterq.base.errors import BadInput
from clusterq.explain.failure import diagnose_logs
from clusterq.plan.merge import nest, stack
from clusterq.plan.payload import payload_folder
from clusterq.services.planning import Planner
from clusterq_launch.deepspeed import local_rank_option
from clusterq_launch.ray_keeper import start_options
from clusterq_launch.task import Task

MESH = "distributed_type: FSDP\nparallelism_config: {parallelism_config_dp_shard_size: 8}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    files = {
        "train.py": "",
        "tune.py": "import ray",
        "fsdp.yaml": "distributed_type: FSDP",
        "zero.yaml": "distributed_type: DEEPSPEED",
        "mesh.yaml": MESH,
        "cut.yaml": "distributed_type: [",
        "ds.json": '{"zero_optimization": {}}',
    }
    for name, text in files.items():
        Path(name).write_text(text)


def venv_with(*packages):
    for name in ("bin", *(f"lib/python3.11/site-packages/{package}" for package in packages)):
        Path("env", name).mkdir(parents=True, exist_ok=True)
    Path("env/bin/activate").touch()
    return "env"


def values_of(launcher, flags="", command="train.py", packages=None):
    packages = ["torch", "accelerate", "ray", "deepspeed"] if packages is None else packages
    launch = {"launcher": launcher, "launcher_flags": shlex.split(flags)}
    resources = {"nodes": 2, "gpus_per_node": 2}
    runtime = {"venv": venv_with(*packages)}
    return {"command": shlex.split(command), "launch": launch, "resources": resources, "runtime": runtime}


def findings_of(values):
    return Planner().check_locally(values).findings


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (("accelerate", "--num_processes 4"), "sets accelerate's --num_processes"),
        (("accelerate", "--config-file nowhere.yaml"), "nowhere.yaml is not a file"),
        (("accelerate", "--config_file cut.yaml"), "cannot be read"),
        (("accelerate", "--config_file ds.json"), "it is DeepSpeed's"),
        (("accelerate", "--config_file mesh.yaml"), "for 8 ranks, and the job has 4"),
        (("accelerate", "--config_file zero.yaml", "train.py", ["accelerate"]), "needs deepspeed"),
        (("deepspeed", "--hostfile hosts"), "sets deepspeed's --hostfile"),
        (("deepspeed", "--deepspeed ds.json"), "no option --deepspeed"),
        (("torchrun", "--nnodes 1"), "sets torchrun's --nnodes"),
        (("srun", "--config_file fsdp.yaml"), "no other launcher"),
        (("ray", "", "ray job submit -- python tune.py"), "needs no `ray job submit`"),
        (("ray", "", "bash -c 'python tune.py; ray stop'"), "needs no `ray stop`"),
        (("ray", "", "train.py", ["ray", "ray-2.9.3.dist-info"]), "Ray 2.9.3 has no token"),
        (("ray", "", "train.py", []), "needs ray"),
        (("deepspeed", "", "train.py", []), "needs deepspeed"),
        (("accelerate", "", "train.py", []), "needs accelerate"),
    ],
)
def test_what_would_fail_or_form_several_worlds_is_refused(values, said):
    first = findings_of(values_of(*values))[0]
    assert (first.severity, said in first.message) == ("error", True), first


@pytest.mark.parametrize(
    "values",
    [
        ("accelerate", "--config_file fsdp.yaml --mixed_precision bf16 --debug"),
        ("deepspeed", "--bind_cores_to_rank --no_local_rank"),
        ("ray", "--resources '{\"disk\": 1}'", "tune.py", ["ray", "ray-2.52.0.dist-info"]),
    ],
)
def test_a_launchers_own_options_are_let_through(values):
    assert findings_of(values_of(*values)) == []


def test_a_package_is_found_through_a_path_file_which_excuses_no_other(tmp_path):
    values = values_of("ray", packages=[""])
    Path("env/lib/python3.11/site-packages/more.pth").write_text(f"import os\n{tmp_path}/more\n")
    assert [finding.severity for finding in findings_of(values)] == ["error"]
    Path("more/ray").mkdir(parents=True)
    assert findings_of(values) == []


@pytest.mark.parametrize(
    ("typed", "launcher", "flags"),
    [
        (
            "accelerate launch --num_processes 4 --config_file fsdp.yaml",
            "accelerate",
            ["--config_file=fsdp.yaml"],
        ),
        ("python3 -m accelerate.commands.launch --multi_gpu", "accelerate", []),
        ("deepspeed --num_gpus=2 --bind_cores_to_rank", "deepspeed", ["--bind_cores_to_rank"]),
    ],
)
def test_the_fix_for_a_typed_launcher_keeps_it_and_its_options(typed, launcher, flags):
    fix = findings_of(values_of("torchrun", command=f"{typed} train.py"))[0].fix
    _, program, _, choice, _ = fix.split("`")
    assert program == "-- python3 train.py"
    assert choice.split() == ["--launcher", launcher, *(f"--launcher-flag={flag}" for flag in flags)]
    assert findings_of(values_of(launcher, " ".join(flags), "python3 train.py")) == []


def test_a_ray_program_is_pointed_to_its_launcher_which_has_no_ranks():
    (finding,) = findings_of(values_of("torchrun", command="tune.py"))
    assert "--launcher ray" in finding.fix
    with pytest.raises(BadInput, match="runs the program once"):
        findings_of(stack(values_of("ray"), nest({"launch.nproc_per_node": 2})))


def test_another_launcher_does_not_get_the_first_ones_options():
    values = stack(values_of("accelerate", "--config_file fsdp.yaml"), nest({"launch.launcher": "deepspeed"}))
    assert Planner().draft(values).plan.launch.launcher_flags == []


def task_of(command="", flags=(), node=0):
    return Task(2, list(flags), command.split(), node, 2, "10.0.0.1", 20001, Path())


@pytest.mark.parametrize(
    ("source", "command", "flags", "expected"),
    [
        ("p.add_argument('--local_rank')", "python3 -u x.py fit", [], (3, "--local_rank")),
        ('p.add_argument("--local-rank")', "python3 -m x", [], (3, "--local-rank")),
        ("set_device(args.local_rank)", "uv run x.py", [], (3, "--local_rank")),
        ("args.local_rank = int(os.environ['LOCAL_RANK'])", "python3 x.py", [], None),
        ("p.add_argument('--lr')", "python3 x.py", [], None),
        ("", "bash x.sh a", ["--local_rank"], (3, "--local_rank")),
        ("p.add_argument('--local_rank')", "python3 x.py", ["--no_local_rank"], None),
    ],
)
def test_deepspeed_gives_local_rank_to_a_program_that_takes_it(source, command, flags, expected):
    Path("x.py").write_text(source)
    assert local_rank_option(task_of(command, flags)) == expected


def test_a_ray_worker_gets_slurms_share_and_none_of_the_heads_options(monkeypatch):
    job = {
        "SLURM_CPUS_ON_NODE": "4",
        "SLURM_MEM_PER_CPU": "100",
        "SLURMD_NODENAME": "n",
        "RAY_ADDRESS": "h:1",
    }
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    flags = ["--include-dashboard=true", f"--object-store-memory={100 * 2**20}"]
    options = start_options(task_of(flags=flags, node=1), Path("/t"))
    assert {"--num-cpus=4", "--num-gpus=2", f"--memory={300 * 2**20}", "--address=h:1"} <= set(options)
    assert not any("include-dashboard" in option for option in options)

    # A site that does not schedule memory leaves it to Ray.
    monkeypatch.delenv("SLURM_MEM_PER_CPU")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert not any("memory" in option for option in start_options(task_of(node=1), Path("/t")))


def test_a_ranks_lines_are_labelled_to_the_last_though_it_leaves_a_process_behind():
    script = r"sleep 100 & echo $! >&2; printf 'a\r\n10%%\r20%%\nlast'; kill -SEGV $$"
    argv = [sys.executable, payload_folder("clusterq_launch"), "labelled", "bash", "-c", script]
    result = subprocess.run(argv, env=os.environ | {"RANK": "3"}, capture_output=True, text=True)
    left, ending = result.stderr.replace("[rank3]:", "").splitlines()
    os.kill(int(left), 9)
    assert result.stdout == "[rank3]:a\n[rank3]:10%\n[rank3]:20%\n[rank3]:last\n"
    assert (result.returncode, ending) == (139, "clusterq: the program ended with exitcode: -11")


RAY_LOG = """\
clusterq: rank 0 on gpu-1
clusterq: rank 1 on gpu-2
clusterq: Ray has gpu-1 at 10.0.0.1
clusterq: Ray has gpu-2 at 10.0.0.2
[rank0]:Traceback (most recent call last):
[rank0]:  File "/w/driver.py", line 10, in <module>
[rank0]:    ray.get([f.remote(i) for i in range(2)])
[rank0]:ray.exceptions.RayTaskError(KeyError): ray::f() (pid=866, ip=10.0.0.2)
[rank0]:  File "/w/driver.py", line 9, in f
[rank0]:KeyError: 'bad column'
[rank0]:clusterq: the program ended with exitcode: 1
"""


def test_why_names_the_node_of_the_ray_task_that_failed():
    Path("job.log").write_text(RAY_LOG)
    found = diagnose_logs([Path("job.log")])
    assert (found.summary, found.host) == ("KeyError: 'bad column'", "gpu-2")


@pytest.mark.parametrize(
    ("launcher", "known", "misspelled"),
    [
        ("accelerate", "--mixed-precision=bf16", "--mixed_precison=bf16"),
        ("torchrun", "--max_rest=1", "--max-restrts=1"),
    ],
)
def test_an_option_that_the_installed_launcher_lacks_is_refused(launcher, known, misspelled):
    def errors(flag):
        values = values_of(launcher, flag) | {"runtime": {"venv": sys.prefix}}
        return [finding.fix for finding in findings_of(values) if finding.rule == "launcher"]

    assert errors(known) == []
    assert errors(misspelled)[0].startswith("Did you mean --m")
