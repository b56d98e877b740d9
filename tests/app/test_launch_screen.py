"""The Cluster and Launch tabs, on the real sandbox."""

import tomllib

import pytest

from clusterq.app.application import ClusterqApp
from clusterq.app.launch.unsent import unsent_path
from clusterq.plan.profile import user_profile_path
from payload.tiny_models import make_model
from support.app import NARROW, fill, go_to_field, submitted_job, using
from support.cluster import clusterq_json, job_field, slurm, wait_for_state

TOKEN = "hf_" + "a1" * 17


async def open_form(user):
    await user.until(lambda: user.app.cluster.value)
    await user.press("2")
    await user.sees("required")


async def test_by_keys_alone_from_the_cluster_to_a_finished_jobs_log(own_sandbox):
    async with using(size=NARROW) as user:
        await user.sees("8 of 8 free")
        await user.press("j", "s", "up", "enter", *"comm", "enter")
        await user.press(*"printenv SLURMD_NODENAME", "enter")
        await user.press("G", "k", "k", "enter", *"sr", "enter", "s")
        await user.sees("Submit printenv?", "1 node x 1 a100 GPU in partition all")
        await user.press("y")
        await user.sees("[rank 0] a100-1", "✓ completed")
        job = await submitted_job(user)
        await user.press("escape")
        await user.sees("My jobs", job)


async def test_a_quantization_takes_the_models_name_and_four_keys(sandbox, tmp_path):
    model = make_model("llama", tmp_path / "tiny")
    profile = user_profile_path("default")
    profile.parent.mkdir(parents=True)
    profile.write_text('[quantize]\ndevice = "cpu"\ndataset = "builtin"\ncalib_size = 4\nseq_len = 32\n')
    async with using() as user:
        await user.until(lambda: user.app.cluster.value)
        await user.press("s")
        await user.type(str(model))
        await user.press("enter")
        await user.sees("Ready to submit", "a rank")
        await user.press("s")
        await user.sees("Submit ptq-tiny?")
        await user.press("y")
        await user.until(lambda: "♥ rank 0" in user.screen_text or "Top-1" in user.screen_text, seconds=400)
        await user.until(lambda: "Top-1" in user.screen_text, seconds=400)


async def test_a_node_opens_to_its_own_jobs_and_their_logs(sandbox):
    jobs = [
        slurm(
            "sbatch",
            "--parsable",
            "-J",
            f"on-{node}",
            "-w",
            node,
            "--gres=gpu:1",
            "--wrap",
            "echo at work; sleep 600",
        )
        for node in ("h100-1", "h100-2")
    ]
    for job in jobs:
        wait_for_state(job, "RUNNING")
    async with using() as user:
        await user.press("1")
        await user.sees("6 of 8 free")
        await user.press("enter", "j", "enter")
        await user.sees("on-h100-2", "1/2 h100 free")
        assert "on-h100-1" not in user.screen_text
        await user.press("enter")
        await user.sees(f"Job {jobs[1]}", "at work")


async def test_the_script_follows_each_key_and_a_wrong_value_is_kept_and_named(sandbox):
    async with using() as user:
        await open_form(user)
        go_to_field(user, "resources.time")
        await user.press("enter", "9", "0")
        await user.sees("#SBATCH --time=90")
        await user.press("x", "enter")
        await user.sees("✗ 90x", "“Time limit” must be a time", "#SBATCH --time=90")
        await user.press("backspace")
        await user.sees("#SBATCH --time=04:00:00")


async def test_a_plan_that_the_cluster_refuses_is_not_submitted_until_a_shape_is_adopted(sandbox, tmp_path):
    (tmp_path / "wide.toml").write_text(
        'command = ["true"]\n[resources]\ngpus_per_node = 4\npartition = "gpu"\n'
    )
    async with using() as user:
        await open_form(user)
        await user.press("l")
        await user.type("wide.toml")
        await user.press("enter")
        await user.sees("1 node x 4 a100")
        await user.press("s")
        await user.sees("did not pass its checks")
        await user.press("y", "escape")
        assert not slurm("squeue", "--noheader")
        await user.press("a")
        await user.sees("Ready to submit")
        await user.press("s")
        await user.sees("Submit true?")
        await user.press("y")
        job = await submitted_job(user)
    assert job_field(job, "Partition") == "all"


async def test_a_run_is_resubmitted_with_changes(sandbox):
    first = clusterq_json("submit", "-J", "twice", "--launcher", "srun", "--", "echo", "two words")["job_id"]
    async with using(ClusterqApp(open_job=first)) as user:
        await user.sees("two words")
        await user.press("e")
        await user.sees(f"job {first} again", "echo 'two words'")
        go_to_field(user, "resources.nodes")
        await user.press("enter", "ctrl+u", "2", "ctrl+s")
        await user.sees("Submit twice?", "2 nodes")
        await user.press("y")
        await user.sees("[ranks 0-1] two words")


async def test_an_sbatch_script_is_loaded_and_saved_as_a_plan_without_its_token(sandbox, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/bash\n#SBATCH -N 2\n#SBATCH -J by-hand\nsrun hostname\n")
    (tmp_path / "plan.toml").write_text("# precious")
    async with using() as user:
        await open_form(user)
        await user.press("l")
        await user.type("job.s")
        await user.press("enter")
        await user.sees("Cannot read")
        await user.press("h", "enter")
        await user.sees("Plan: job.sh", "by-hand")
        if len(user.app.screen_stack) > 1:
            await user.press("escape")
        await fill(user, "runtime.env", f"HF_TOKEN={TOKEN} SEED=1")
        await user.sees("HF_TOKEN=[hidden] SEED=1")
        await user.press("w", "enter")
        await user.sees("Press Enter again")
        assert (tmp_path / "plan.toml").read_text() == "# precious"
        await user.press("enter")
        await user.is_told("Saved plan.toml")
    saved = tomllib.loads((tmp_path / "plan.toml").read_text())
    assert TOKEN not in str(saved)
    assert (saved["resources"]["nodes"], saved["runtime"]["pass_env"]) == (2, ["HF_TOKEN"])


@pytest.mark.parametrize("leave", [("q",), ("t", *"comm-test", "enter")])
async def test_a_plan_that_was_typed_and_left_can_be_had_back(leave):
    async with using() as user:
        await user.press("2")
        await fill(user, "name", "half-done")
        await user.press(leave[0])
        if leave[1:]:
            await user.sees("Start from")
            await user.press(*leave[1:])
            await user.sees("Test communication")
    assert unsent_path().exists()
    async with using() as user:
        await user.press("2", "t")
        await user.sees("The last unsent plan")
        await user.press("down", "enter")
        await user.sees("--job-name=half-done")
