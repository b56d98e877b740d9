import tomllib
from pathlib import Path

from support.cluster import clusterq, clusterq_json


def test_init_writes_a_profile_that_submit_uses_and_guesses_no_network(sandbox, tmp_path):
    path = clusterq_json("init", env={"SCRATCH": str(tmp_path)})["path"]
    assert Path(path).stat().st_mode & 0o777 == 0o600
    with Path(path).open("rb") as file:
        profile = tomllib.load(file)
    assert profile["resources"] == {"partition": "gpu", "gpu_request": "gpus-per-node"}
    assert (profile["runs_dir"], profile["runtime"]["env"]) == (f"{tmp_path}/clusterq-runs", {})
    assert "#SBATCH --partition=gpu\n" in clusterq("submit", "--dry-run", "--", "true").stdout
    assert "--force" in clusterq("init", status=2).stderr


def test_doctor_names_the_reader_and_a_broken_profile(sandbox, tmp_path):
    checks = {check["check"]: check for check in clusterq_json("doctor")["checks"]}
    assert "3 nodes and 8 GPUs" in checks["slurm"]["message"]
    assert "pyslurm" in checks["reader"]["message"]
    (tmp_path / "site.toml").write_text("[resources]\nacount = 'a'")
    assert "Did you mean resources.account" in clusterq("doctor", "--site=site.toml", status=1).stdout


def test_a_printed_template_is_a_plan(tmp_path):
    assert len(clusterq_json("templates")) == 11
    (tmp_path / "plan.toml").write_text(clusterq("templates", "comm-test").stdout)
    assert "clusterq_ptq.comm_test" in clusterq("submit", tmp_path / "plan.toml", "--dry-run").stdout
    assert "Did you mean swift-grpo" in clusterq("templates", "swift", status=2).stderr


def test_init_builds_on_the_machines_profile(sandbox, private_home):
    (private_home / "machine/clusterq/sites").mkdir(parents=True)
    (private_home / "machine/clusterq/sites/default.toml").write_text(
        '[resources]\npartition = "all"\ntime = "7"'
    )
    clusterq("init")
    resources = clusterq_json("submit", "--dry-run", "--", "true")["plan"]["resources"]
    assert (resources["partition"], resources["time"]) == ("all", "7")
