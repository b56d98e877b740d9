"""Each rule, with a plan that it catches and the same plan mended."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from clusterq.base.units import GIB
from clusterq.preflight import files
from clusterq.preflight.account import check_account
from clusterq.preflight.limits import check_limits
from clusterq.preflight.memory import gpu_memory
from clusterq.slurm.accounting import parse_account_limits
from clusterq.slurm.cluster import Partition
from clusterq.workloads import checks
from clusterq.workloads.quantize import source
from clusterq.workloads.quantize.inspection import inspect_inputs
from clusterq.workloads.quantize.model_checks import check_model
from clusterq.workloads.quantize.model_facts import Tensor
from support.model_folders import read_folder
from support.plans import cluster, draft, headers_only_model, node

HEADROOM = "general/ptq/nvfp4_act_headroom-kv_fp8_cast"
PTQ = {"quantize.model": "model", "quantize.recipe": "nvfp4", "quantize.dataset": "builtin"}
IMAGE = {"runtime.image": "ubuntu:24.04"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_EXE", "MAMBA_EXE", "MODULEPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    headers_only_model(tmp_path / "model")
    for name in ("full/file", "bare/bin/activate", "image.sqsh", "a,b/data.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "bin").mkdir()
    for name in ("true", "x"):
        (tmp_path / "bin" / name).touch(0o755)


def rules(findings):
    return [finding.rule for finding in findings]


def assert_caught_then_passed(check, rule, faulty, mend):
    findings = [finding for finding in check(faulty) if finding.rule != "serving"]
    assert rules(findings) == [rule]
    assert findings[0].fix or findings[0].severity == "note"
    assert set(rules(check(faulty | mend))) <= {"one-process", "serving"}


@pytest.mark.parametrize(
    ("rule", "faulty", "mend"),
    [
        ("placeholder", {"resources.account": "{account}"}, {"resources.account": "six@a100"}),
        ("placeholder", {"command": ["x", "<fill in: data>"]}, {"command": ["x", "<eos>", "{step}"]}),
        ("missing-path", PTQ | {"quantize.model": "./absent"}, PTQ),
        ("missing-path", {"runtime.image": "absent.sqsh"}, {"runtime.image": "image.sqsh"}),
        ("missing-path", {"runtime.venv": "full"}, {"runtime.venv": sys.prefix}),
        ("missing-path", IMAGE | {"runtime.mounts": ["absent:/data"]}, {"runtime.mounts": ["full:/data:ro"]}),
        (
            "export-dir",
            PTQ | {"quantize.export_dir": "full", "quantize.overwrite": True},
            {"quantize.export_dir": "new"},
        ),
        (
            "export-dir",
            PTQ | {"quantize.export_dir": "model", "quantize.overwrite": True},
            {"quantize.export_dir": "a/b"},
        ),
        ("export-dir", PTQ | {"quantize.export_dir": "full/file/out"}, {"quantize.export_dir": "full/out"}),
        ("mount", IMAGE | {"runtime.mounts": ["full:relative"]}, {"runtime.mounts": ["full"]}),
        ("mount", IMAGE | {"launch.workdir": "a,b"}, {"launch.workdir": "full"}),
        ("image", {"runtime.image": "two words"}, {"runtime.image": "me@nvcr.io#nvidia/pytorch:26.02-py3"}),
        ("missing-packages", PTQ | {"runtime.venv": "bare"}, {"runtime.venv": sys.prefix}),
        ("missing-packages", {"runtime.venv": "bare"}, {"launch.launcher": "srun"}),
        ("runtime-missing", {"runtime.conda": "train"}, {"runtime.conda": ""}),
        ("runtime-missing", IMAGE | {"runtime.container": "apptainer"}, {"runtime.container": "pyxis"}),
        ("missing-program", {"command": ["python", "tran.py"]}, {"command": ["python", "full/file"]}),
        ("missing-program", {"command": ["--lr", "3"]}, {"command": ["-m", "x", "--lr", "3"]}),
        ("log-path", {"resources.output": "logs/%j/out"}, {"resources.output": "logs/%x/%j.out"}),
        ("log-path", {"resources.output": "full/file"}, {"resources.output": "full/%j"}),
        ("other-cluster", {"resources.directives": ["-Mfar"]}, {"resources.directives": ["--nice"]}),
        (
            "own-directive",
            {"resources.directives": ["--gpus=4"]},
            {"resources.directives": ["--gres=nvme:1"]},
        ),
        ("nested-launcher", {"command": ["-m", "torch.distributed.run", "x"]}, {"command": ["-m", "x"]}),
        ("unused-image", IMAGE | {"body": "srun hostname"}, {"runtime.image": ""}),
        ("unset-variable", {"runtime.pass_env": ["NOT_SET"]}, {"runtime.pass_env": ["PATH"]}),
        ("nested-launcher", {"command": ["accelerate", "launch", "a.py"]}, {"launch.launcher": "srun"}),
        (
            "visible-devices",
            {"runtime.env": {"CUDA_VISIBLE_DEVICES": "0"}},
            {"resources.gpu_request": "none"},
        ),
        ("own-directive", {"resources.directives": ["--output=x"]}, {"resources.directives": ["--nice"]}),
        ("recipe", PTQ | {"quantize.recipe": HEADROOM, "resources.nodes": 2}, {"resources.nodes": 1}),
        ("recipe", PTQ | {"quantize.recipe": HEADROOM, "resources.nodes": 2}, {"quantize.method": "max"}),
        ("recipe", PTQ | {"quantize.recipe": "mxfp8", "quantize.method": "mse"}, {"quantize.recipe": "fp8"}),
        ("recipe", PTQ | {"quantize.recipe": "none", "quantize.method": "mse"}, {"quantize.recipe": "fp8"}),
        ("recipe", PTQ | {"quantize.kv_cache": "fp9"}, {"quantize.kv_cache": "fp8"}),
        ("recipe", PTQ | {"resources.gpus_per_node": 0}, {"quantize.device": "cpu"}),
    ],
)
def test_local_rules(rule, faulty, mend):
    assert_caught_then_passed(
        lambda given: checks.check_locally(draft(given), Path("/runs")), rule, faulty, mend
    )


def test_installed_as_a_tool_it_checks_the_active_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "pipx_metadata.json").touch()
    assert checks.check_locally(draft(PTQ), Path("/runs")) == []
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    assert rules(checks.check_locally(draft(PTQ), Path("/runs"))) == ["missing-packages"]


def test_a_chosen_environment_that_lacks_the_payloads_packages_is_where_they_have_to_go():
    (finding,) = checks.check_locally(draft(PTQ | {"runtime.venv": "bare"}), Path("/runs"))
    assert "into that environment" in finding.fix


def test_a_nemo_file_points_to_its_template(tmp_path):
    (tmp_path / "llama.nemo").touch()
    (finding,) = checks.check_locally(draft({"quantize.model": "llama.nemo"}), Path("/runs"))
    assert "nemo-ptq" in finding.fix


def test_a_folder_on_the_login_nodes_own_disk():
    assert rules(files.check_shared("run folder", Path("/dev/shm/runs"), "")) == ["node-local"]
    assert rules(files.check_shared("run folder", Path("/proc/self"), "")) == []


@pytest.mark.parametrize(
    ("rule", "site", "faulty", "mend"),
    [
        ("unknown-partition", cluster(), {"partition": "gpu,nope"}, {"partition": "gpu"}),
        ("no-partition", cluster(node(gres=""), is_default=False), {}, {"partition": "gpu"}),
        ("time-limit", cluster(max_seconds=3600), {"time": "61"}, {"time": "60"}),
        ("time-limit", cluster(max_seconds=3600), {"time": "UNLIMITED"}, {"time": ""}),
        ("node-count", cluster(max_nodes=2), {"nodes": 3}, {"nodes": 2}),
        ("node-count", cluster(max_nodes=2), {"nodelist": "n[1-3]"}, {"nodelist": "n[1-2]"}),
        ("memory", cluster(max_memory_per_cpu_mib=2000), {"mem": "200G"}, {"mem": "128000M"}),
        ("node-count", cluster(), {"nodes": 5}, {"nodes": 4}),
        ("nodes-down", cluster(node(), node("n2", state=("DOWN",))), {"nodes": 2}, {"nodes": 1}),
        (
            "nodes-down",
            cluster(node("n1"), node("n2", state=("DRAIN",))),
            {"nodelist": "n2"},
            {"nodelist": "n1"},
        ),
        (
            "nodes-down",
            cluster(node("n1"), node("n2", state=("DRAIN",))),
            {"exclude": "n1"},
            {"exclude": "n2"},
        ),
        ("node-count", cluster(), {"nodes": 3, "exclude": "n[0-1]"}, {"exclude": "n0"}),
        ("gpu-count", cluster(), {"gpus_per_node": 9}, {"gpus_per_node": 8}),
        ("gpu-count", cluster(node(gres="")), {"gpus_per_node": 8}, {"gpu_request": "none"}),
        ("gpu-type", cluster(), {"gpu_type": "h200"}, {"gpu_type": "h100"}),
        (
            "gpu-type",
            cluster(node(gres="gpu:8", features=("a100",))),
            {"gpu_type": "a100"},
            {"gpu_request": "constraint"},
        ),
        (
            "constraint",
            cluster(node(features=("ib",))),
            {"constraint": "ib&nvlink"},
            {"constraint": "ib|nvlink"},
        ),
        ("cpus", cluster(), {"cpus_per_task": 65}, {"cpus_per_task": 64}),
        ("memory", cluster(), {"mem": "501G"}, {"mem": "500G"}),
        ("account", cluster(deny_accounts=("guest",)), {"account": "guest"}, {"account": "staff"}),
        ("qos", cluster(allow_qos=("normal",)), {"qos": "high"}, {"qos": "normal"}),
    ],
)
def test_partition_rules(rule, site, faulty, mend):
    def check(resources):
        return check_limits(draft(base={"resources": resources}, on=site).plan, site)

    assert_caught_then_passed(check, rule, faulty, mend)


def test_a_partition_that_is_not_up():
    assert rules(check_limits(draft().plan, cluster(state="DRAIN"))) == ["partition-state"]


@pytest.mark.parametrize(
    ("rule", "faulty", "mend"),
    [
        ("account", {"account": "visoin"}, {"account": "vision"}),
        ("qos", {"account": "speech", "qos": "short"}, {"account": "vision"}),
        ("qos-limit", {"qos": "short", "time": "31"}, {"time": "30"}),
        ("qos-limit", {"qos": "short", "nodes": 2, "gpus_per_node": 2}, {"gpus_per_node": 1}),
        ("qos-limit", {"account": "speech", "nodes": 2}, {"nodes": 1}),
        ("qos-limit", {"qos": "small", "cpus_per_task": 5}, {"cpus_per_task": 4}),
        ("qos-limit", {"qos": "small", "mem": "9G"}, {"mem": "8G"}),
        ("qos-limit", {"qos": "small", "gpus_per_node": "h100:2"}, {"gpus_per_node": "a100:2"}),
        ("qos-limit", {"qos": "small", "gpus_per_node": 3}, {"gpus_per_node": 2}),
        ("qos-limit", {"qos": "small", "nodes": 4}, {"nodes": 3}),
    ],
)
def test_account_rules(rule, faulty, mend):
    recorded = Path(__file__).parents[1] / "slurm/recorded/22.05.8"
    account_limits = parse_account_limits(
        *((recorded / name).read_text() for name in ("users.txt", "qos.txt"))
    )

    def check(resources):
        return check_account(
            draft(base={"resources": {"time": "10"} | resources}).plan,
            Partition("gpu"),
            account_limits,
        )

    assert_caught_then_passed(check, rule, faulty, mend)


REMOTE_CODE = {"auto_map": {"AutoModel": "own.Model"}}


@pytest.mark.parametrize(
    ("rule", "config", "faulty", "mend"),
    [
        ("remote-code", REMOTE_CODE | {"model_type": "homegrown"}, {}, {"quantize.trust_remote_code": True}),
        ("quantized-model", {"quantization_config": {}}, {}, PTQ),
        ("quantized-model", {"text_config": {"quantization_config": {}}}, {}, PTQ),
        (
            "block-size",
            {"hidden": 576} | REMOTE_CODE,
            {"quantize.recipe": "int4_awq"},
            {"quantize.recipe": "nvfp4"},
        ),
        ("block-size", {"hidden": 40}, {}, {"quantize.skip_layers": ["qkv_proj", "up_proj"]}),
        ("model", {}, {"quantize.model": "full"}, PTQ),
    ],
)
def test_model_rules(tmp_path, rule, config, faulty, mend):
    headers_only_model(tmp_path / "odd", **config)
    faulty = PTQ | {"quantize.model": "odd"} | faulty
    assert_caught_then_passed(lambda given: inspect_inputs(draft(given)).findings, rule, faulty, mend)


@pytest.mark.parametrize(
    ("rule", "faulty", "mend"),
    [
        ("dataset", {"quantize.calib_size": 4}, {"quantize.calib_size": 3}),
        ("dataset", {"quantize.text_column": "nope"}, {"quantize.text_column": "TEXT"}),
        ("skip-layers", {"quantize.skip_layers": ["nope"]}, {"quantize.skip_layers": ["layers.0.*"]}),
    ],
)
def test_what_the_payload_would_refuse_after_the_queue(tmp_path, rule, faulty, mend):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\r\n\r\n{"text": "b"}\r\n{"text": "c"}')
    faulty = PTQ | {"quantize.dataset": "rows.jsonl", "quantize.calib_size": 2} | faulty
    assert_caught_then_passed(lambda given: inspect_inputs(draft(given)).findings, rule, faulty, mend)


def test_a_download_that_was_cut_short(tmp_path):
    with (tmp_path / "model/model.safetensors").open("r+b") as file:
        file.truncate(5000)
    assert "missing or damaged" in inspect_inputs(draft(PTQ)).findings[0].message


def test_room_for_the_export(tmp_path):
    facts = read_folder(tmp_path / "model")
    huge = replace(
        facts, tensors={name: tensor._replace(size=2**60) for name, tensor in facts.tensors.items()}
    )
    assert rules(check_model(draft(PTQ).plan.quantize, huge)) == ["disk-space"]
    assert rules(check_model(draft(PTQ).plan.quantize, facts)) == []


def test_a_search_wants_room_for_its_tries(tmp_path):
    facts = read_folder(tmp_path / "model")
    half_the_disk = Tensor((1,), shutil.disk_usage(tmp_path).free // 2)
    large = replace(facts, tensors=facts.tensors | {"table": half_the_disk})
    (finding,) = check_model(draft(PTQ | {"quantize.recipe": "auto"}).plan.quantize, large)
    assert (finding.rule, finding.severity) == ("disk-space", "warning")
    assert rules(check_model(draft(PTQ | {"quantize.recipe": "fp8"}).plan.quantize, large)) == []


@pytest.mark.parametrize(
    ("names", "gib"),
    [
        (["NVlink_A100_40GB"], 40),
        (["nvidia_a100_1g.5gb"], 5),
        (["nvidia_gb200"], 185),
        (["gpu", "ib", "l40s"], 45),
        (["a1000"], 0),
    ],
)
def test_gpu_sizes_from_names(names, gib):
    assert (gpu_memory(names, {}) or 0) == gib * GIB


def test_the_model_types_that_need_no_remote_code_are_those_of_transformers():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    listed = Path(source.__file__).with_name("native_model_types.txt").read_text().split()
    assert listed == sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
