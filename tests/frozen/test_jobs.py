"""Real jobs that are held, edited and released."""

import os
import shutil
from pathlib import Path

import pytest

from clusterq.runs.store import default_runs_dir
from support.app import using
from support.cluster import clusterq, clusterq_json, log_of, slurm, start_again, wait_for_state, wait_until
from support.projects import edit_all, git, repository, write

TRAIN = """\
import os, pathlib, sys, helper
seen = ["old", helper.WORD, pathlib.Path(sys.argv[1].split("=")[1]).read_text()]
with open(pathlib.Path(__file__).parent / f"seen-{os.environ['SLURM_JOB_ID']}", "a") as file:
    file.write(" ".join(seen) + "\\n")
"""
FILES = {
    "train.py": TRAIN,
    "helper.py": "WORD = 'old'",
    "conf/a.yaml": "old",
    ".gitignore": "seen-*\n*.out\n",
}
COMMAND = ("--", "train.py", "--config=conf/a.yaml")
HELD = ("--directive=--hold", "--gpus-per-node=0")


@pytest.fixture
def tree(sandbox, project, monkeypatch):
    monkeypatch.chdir(repository(project, FILES))
    return project


def seen_by(*jobs):
    """Release the jobs, and return the words that each one's ranks wrote."""
    slurm("scontrol", "release", ",".join(job["job_id"] for job in jobs))
    words = []
    for job in jobs:
        assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED", log_of(job)
        words.append(Path(f"seen-{job['job_id']}").read_text().split())
    return words


def test_a_waiting_job_its_requeue_and_its_resubmits(tree):
    clusterq("submit", "--dry-run", *COMMAND)
    assert not default_runs_dir().exists()
    write(tree, {"big.bin": "x" * 2**21, "helper.py": "WORD = 'old'  # not committed\n"})
    frozen = clusterq_json("submit", *HELD, "--launcher=srun", "-N2", "--requeue", *COMMAND)
    assert "big.bin" in frozen["findings"][-1]["message"]
    live = clusterq_json("submit", *HELD, "--launcher=srun", "--no-freeze", *COMMAND)
    by_hand = {"job_id": slurm("sbatch", "--parsable", Path(frozen["run_dir"], "job.sbatch"))}
    edit_all(tree)
    today = clusterq_json("resubmit", frozen["job_id"], "-N1")
    assert seen_by(frozen, live, by_hand) == [["old"] * 6, ["new"] * 3, ["new"] * 6]

    (tree / "train.py").unlink()
    same = clusterq_json("resubmit", frozen["job_id"], "-N1", "--same-code")
    clusterq("requeue", frozen["job_id"])
    start_again(frozen)
    assert seen_by(today, same) == [["new"] * 3, ["old"] * 3]
    seen = Path(f"seen-{frozen['job_id']}")
    wait_until(lambda: len(seen.read_text().split()) == 12)
    assert set(seen.read_text().split()) == {"old"}
    assert "no frozen copy" in clusterq("resubmit", live["job_id"], "--same-code", status=2).stderr

    code = clusterq_json("code", frozen["job_id"])
    assert (code["commit"], code["frozen"], code["dirty"]) == (git(tree, "rev-parse", "HEAD"), True, True)
    assert (code["packages"]["pytest"], code["packages_seen_by"]) == (pytest.__version__, "job")
    assert "+WORD = 'old'  # not committed\n" in clusterq("code", frozen["job_id"], "--diff").stdout
    assert "not frozen" in clusterq("code", live["job_id"]).stdout


def test_a_body_and_a_users_own_scripts(tree):
    run = "srun python3 train.py --config=conf/a.yaml\n"
    header = "#!/bin/bash -e\n#SBATCH --hold\n"
    write(
        tree,
        {
            "plain.sh": f"{header}echo $CLUSTERQ_STACKS\n{run}",
            "env.sh": "export PYTHONPATH=conf\n",
            "posix.sh": f"#!/bin/sh\n#SBATCH -H\n{run}",
        },
    )
    write(
        tree,
        {
            "sets.sh": f"{header}source env.sh\necho $1 >&2\n{run}",
            "plan.toml": f"body = '''source env.sh\n{run}'''",
        },
    )
    plain = clusterq_json("submit", "plain.sh")
    sets = clusterq_json("submit", "sets.sh", "--no-agent", "--", "argument")
    body = clusterq_json("submit", "plan.toml", *HELD)
    live = clusterq_json("submit", "plain.sh", "--no-freeze")
    posix = clusterq_json("submit", "posix.sh")
    assert "not frozen, since the script is not Bash's" in posix["findings"][-1]["message"]
    for name in ("train.py", "helper.py", "conf/a.yaml"):
        (tree / name).write_text(FILES[name].replace("old", "new"))
    assert seen_by(plain, sets, body, live, posix) == [["old"] * 3] * 3 + [["new"] * 3] * 2
    assert "argument" in Path(f"slurm-{sets['job_id']}.out").read_text()
    assert "/dev/shm/clusterq-" in Path(f"slurm-{plain['job_id']}.out").read_text()


def test_an_own_script_fails_if_its_hook_was_emptied(tree):
    write(tree, {"job.sh": "#!/bin/bash -x\n#SBATCH --hold\ntouch ran-$SLURM_JOB_ID\n"})
    whole, damaged = (clusterq_json("submit", "job.sh", "--no-agent") for _ in range(2))
    Path(damaged["run_dir"], "code/.clusterq/bash-env.sh").write_text("")
    whole_id, damaged_id = whole["job_id"], damaged["job_id"]
    slurm("scontrol", "release", f"{whole_id},{damaged_id}")
    assert wait_for_state(damaged_id, "COMPLETED", "FAILED", "CANCELLED") == "FAILED"
    assert "frozen code is gone" in Path(f"slurm-{damaged_id}.out").read_text()
    assert not Path(f"ran-{damaged_id}").exists()
    wait_for_state(whole_id, "COMPLETED")
    assert Path(f"slurm-{whole_id}.out").read_text() == f"+ touch ran-{whole_id}\n"


def test_a_result_that_a_sweeps_runs_share_unseen_is_kept_and_the_first_run_can_go(tree):
    program = """\
import os, sys
for name in ("result.txt", "result.txt", "draft"):
    open(name, "w").write(sys.argv[1])
os.replace("draft", "model.txt")
"""
    write(tree, {"saves.py": program})
    sweep = ("--sweep=seed=a,b,c", "--max-running=1", "--launcher=srun")
    gone, first, second = clusterq_json("submit", *HELD, *sweep, "--", "saves.py", "{seed}")["jobs"]
    clusterq("cancel", gone["job_id"])
    shutil.rmtree(gone["run_dir"])
    for job in (first, second):
        slurm("scontrol", "release", job["job_id"])
        assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED", log_of(job)
    kept = sorted(Path(second["run_dir"]).glob("overwritten/*"), key=lambda path: path.name[-5])
    assert [(path.name.split("-")[-1], path.read_text()) for path in kept] == [
        ("model.txt", "b"),
        ("result.txt", "b"),
    ]
    assert (tree / "result.txt").read_text() == "c"
    assert "overwrites" not in log_of(first)
    assert "result.txt, which run 1 of its sweep wrote" in log_of(second)


@pytest.mark.torch
def test_weights_that_a_sweeps_runs_save_to_one_path_are_kept_at_any_size_and_place(tree, tmp_path_factory):
    import torch
    from safetensors.torch import load_file

    scratch = tmp_path_factory.mktemp("scratch")
    program = f"""\
import pathlib, sys, torch
from safetensors.torch import save_file
seed = float(sys.argv[1])
torch.save(torch.full((3_000_000,), seed), pathlib.Path("{scratch}/model.pt"))
save_file({{"weight": torch.tensor(seed)}}, filename="model.safetensors")
"""
    write(tree, {"saves.py": program})
    sweep = ("--sweep=seed=1,2", "--max-running=1", "--launcher=srun", "--gpus-per-node=0")
    jobs = clusterq_json("submit", *sweep, "--", "saves.py", "{seed}")["jobs"]
    for job in jobs:
        assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED", log_of(job)
    saved = {path.name: torch.load(path).mean().item() for path in scratch.iterdir()}
    assert saved == {"model.pt.run-0": 1, "model.pt": 2}
    (kept,) = Path(jobs[1]["run_dir"]).glob("overwritten/*")
    assert (load_file(kept)["weight"], load_file(tree / "model.safetensors")["weight"]) == (1, 2)


def test_a_job_runs_after_its_project_was_renamed(tree):
    job = clusterq_json("submit", *HELD, "--launcher=srun", *COMMAND)
    os.chdir(tree.parent)
    edit_all(tree.rename(tree.with_name("renamed")))
    slurm("scontrol", "release", job["job_id"])
    assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED", log_of(job)
    assert (tree / f"seen-{job['job_id']}").read_text() == "old old old\n"


@pytest.mark.torch
def test_ranks_under_torchrun(tree):
    job = clusterq_json("submit", *HELD, "--launcher=torchrun", "--nproc-per-node=2", *COMMAND)
    edit_all(tree)
    assert seen_by(job) == [["old"] * 6]


async def test_the_code_tab_shows_the_record_and_resubmits_that_code(tree):
    write(tree, {"helper.py": "WORD = 'old'  # [/not] committed\n"})
    job = clusterq_json("submit", *HELD, "--launcher=srun", *COMMAND)
    clusterq("cancel", job["job_id"])
    edit_all(tree)
    async with using() as user:
        await user.sees("train")
        await user.press("enter", "V")
        await user.sees(git(tree, "rev-parse", "HEAD"), "frozen at the submit: 4 files", "# [/not] committed")
        await user.press("enter")
        await user.sees("annotated-types==")
        await user.press("s")
        await user.sees("--config=conf/a.yaml", "Launch")
        await user.press("ctrl+s")
        await user.sees(f"the same as job {job['job_id']}'s")
        await user.press("y")
        await user.sees("Dash")
    assert seen_by({"job_id": slurm("squeue", "--noheader", "--format=%i"), "run_dir": ""}) == [["old"] * 3]
