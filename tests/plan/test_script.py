"""Rendered scripts against the copies in scripts/. Run with UPDATE_SCRIPTS=1 to rewrite those."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterq.plan.payload import AGENT_PACKAGE, PACKAGE, payload_folder
from clusterq.plan.script.shell import quote, quote_item
from clusterq.plan.template_catalogue import read_template
from clusterq_ptq.spec.versions import MINIMUM_TORCH, REQUIREMENTS
from support.cluster import REPOSITORY
from support.plans import ONE_JOB_TEMPLATES, cluster, draft, node, shellcheck

BIG_CLUSTER = cluster(*(node(f"n{index}") for index in range(32)))
PLANS = {
    "quantize": {
        "quantize.model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "quantize.dataset": "calib.jsonl",
        "quantize.export_dir": "out/",
        "resources.nodes": 2,
        "runtime.path": ["/envs/clusterq/bin"],
    },
    "torchrun-venv": {
        "command": ["train.py", "--lr", "1e-5"],
        "runtime.venv": "/envs/a b",
        "launch.nsys": True,
    },
    "srun-requeue": {
        "command": ["./solver", "--steps", "10"],
        "launch.launcher": "srun",
        "resources.gpus_per_node": "h100:4",
        "resources.gpu_request": "gres",
        "resources.mail_user": "team@example.org",
        "resources.directives": ["--comment two words"],
        "requeue.enabled": True,
        "runtime.path": ["/opt/solver/bin"],
        "runtime.setup": "ulimit -l unlimited",
    },
    "apptainer": {
        "quantize.model": "/models/llama",
        "quantize.recipe": "general/ptq/nvfp4_act_headroom-kv_fp8_cast",
        "resources.gpus_per_node": 4,
        "runtime.image": "/images/pytorch.sif",
        "runtime.wheels": "/wheels",
        "runtime.mounts": ["/data:/mnt/data:ro"],
    },
    "body": {"body": "srun hostname\n", "resources.array": "0-3"},
}
BUNDLED = ("comm-test", "serve", "evaluate", "jupyter", "tensorboard")


def rendered(name):
    place = {"launch.workdir": "/project", "runtime.cache": "/cache"}
    if name in PLANS:
        script = draft(place | PLANS[name], BIG_CLUSTER).script
    else:
        venv = {"runtime.venv": "/envs/train"} if name in BUNDLED else {}
        script = draft(place | venv, BIG_CLUSTER, base=read_template(name)).script
    # The checksum covers the payload's path too.
    script = re.sub(r"(?<=# clusterq-plan )\w+", "0" * 16, script)
    for package in (AGENT_PACKAGE, PACKAGE):
        script = script.replace(quote(str(payload_folder(package))), f"/installed/{package}")
    return script


@pytest.mark.parametrize("name", [*PLANS, *ONE_JOB_TEMPLATES])
def test_script_matches_its_copy_and_passes_shellcheck(name):
    script, copy = rendered(name), Path(__file__).with_name("scripts") / f"{name}.sbatch"
    if os.environ.get("UPDATE_SCRIPTS"):
        copy.write_text(script)
    assert script == copy.read_text()
    shellcheck(script)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1, max_size=20))
def test_any_text_reaches_bash_unchanged(words):
    for quoting in (quote, quote_item):
        code = f"words=({' '.join(map(quoting, words))}); printf '%s\\0' \"${{words[@]}}\""
        assert "\n" not in code
        assert (
            subprocess.run(["bash", "-c", code], capture_output=True).stdout.decode().split("\0")[:-1]
            == words
        )


@pytest.mark.parametrize(
    ("request_by", "constraint", "expected"),
    [
        ("gpus-per-node", None, ["--gpus-per-node=h100:2"]),
        ("gres", "ib", ["--gres=gpu:h100:2", "--constraint=ib"]),
        ("constraint", None, ["--gres=gpu:2", "--constraint=h100"]),
        ("constraint", "a|b", ["--gres=gpu:2", "--constraint=(a|b)&h100"]),
        ("none", None, []),
    ],
)
def test_gpus_are_requested_the_way_the_site_wants(request_by, constraint, expected):
    keys = {"gpus_per_node": "h100:2", "gpu_request": request_by, "constraint": constraint}
    script = draft({f"resources.{key}": value for key, value in keys.items()}).script
    assert re.findall(r"^#SBATCH (--(?:gpus|gres|constraint).*)", script, re.MULTILINE) == expected


def pyxis_flags(tmp_path, dotted):
    """Runs the script's own container lines, and gives the words that srun would get."""
    script = draft(
        {"runtime.image": "nvcr.io#nvidia/pytorch:26.02-py3", "launch.workdir": str(tmp_path)} | dotted
    ).script
    lines = re.findall(
        r"^(?:export HF_.*|mounts.*|\[\[ ! -f \$HF_TOKEN.*|container=\((?s:.*?)^\))", script, re.MULTILINE
    )
    code = "\n".join([*lines, 'printf "%s\\n" "${container[@]}"'])
    environ = {"HOME": str(tmp_path / "home"), "CLUSTERQ_RUN_DIR": "/runs/1"}
    words = subprocess.run(
        ["bash", "-euc", code], env=environ, capture_output=True, text=True, check=True
    ).stdout
    return dict(word.split("=", 1) for word in words.splitlines())


def test_pyxis_sees_every_path_and_variable_of_the_plan(tmp_path):
    token = tmp_path / "home/.cache/huggingface/token"
    token.parent.mkdir(parents=True)
    token.touch()
    flags = pyxis_flags(
        tmp_path,
        {
            "quantize.model": "/models/my llama",
            "quantize.dataset": "/data/calib.jsonl",
            "quantize.export_dir": "/results/out",
            "runtime.cache": "/cache",
            "runtime.mounts": ["/topo.xml:/etc/topo.xml:ro"],
            "runtime.env": {"NCCL_DEBUG": "INFO", "HF_TOKEN": "hf_" + "a" * 34},
            "runtime.setup": "export UCX_TLS=rc",
        },
    )
    mounts = flags["--container-mounts"].split(",")
    assert all(re.fullmatch(r"/[^:]+:/[^:]+(:ro)?", mount) for mount in mounts)
    for path in ("/models/my llama", "/data/calib.jsonl", "/results", "/cache", "/runs/1", tmp_path):
        assert f"{path}:{path}" in mounts
    assert {"/topo.xml:/etc/topo.xml:ro", f"{token}:{token}:ro"} <= set(mounts)
    passed = {
        "PYTHONPATH",
        "NCCL_DEBUG",
        "UCX_TLS",
        "HF_TOKEN",
        "HF_HOME",
        "HF_TOKEN_PATH",
        "MASTER_ADDR",
        "MASTER_PORT",
    }
    assert passed <= set(flags["--container-env"].split(","))
    assert "PATH" not in flags["--container-env"].split(",")
    assert flags["--container-workdir"] == str(tmp_path)
    assert flags["--container-image"] == "nvcr.io#nvidia/pytorch:26.02-py3"


def test_a_model_of_links_brings_their_targets(tmp_path, tmp_path_factory):
    blobs, model = tmp_path_factory.mktemp("blobs"), tmp_path_factory.mktemp("snapshot")
    (model / "config.json").symlink_to(blobs / "0a1b")
    flags = pyxis_flags(tmp_path, {"quantize.model": str(model), "runtime.image": "image.sqsh"})
    assert f"{blobs}:{blobs}" in flags["--container-mounts"].split(",")
    assert flags["--container-image"] == str(tmp_path / "image.sqsh")


def test_a_registry_image_is_imported_by_one_step_whose_nodes_wait_for_one_another():
    script = draft(
        {"quantize.model": "org/model", "runtime.image": "nvcr.io#nvidia/pytorch:26.02-py3"}
    ).script
    assert "install_packages.py" in script
    assert script.count('"${container[@]}"') == 1
    assert "--rdzv-conf=timeout=3600" in script


def test_images_get_the_packages_of_the_ptq_extra():
    extra = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "ptq"
    ]
    assert sorted([*REQUIREMENTS, f"torch>={MINIMUM_TORCH}"]) == sorted(extra)
