"""Resubmitting a user's own script in the app, and a launcher's options in the form."""

from clusterq.app.application import ClusterqApp
from support.app import fill, using
from support.cluster import clusterq_json, job_field, slurm, wait_for_state


async def test_a_job_of_plain_sbatch_is_replaced_with_other_options_and_arguments(sandbox, tmp_path):
    (tmp_path / "job.sh").write_text('#!/bin/bash\n#SBATCH -t 5\necho "got $*"\n')
    old = slurm("sbatch", "--parsable", "--hold", "-c2", "job.sh", "one")
    async with using(ClusterqApp(open_job=old)) as user:
        await user.sees("job.sh")
        await user.press("e")
        await user.sees(f"Resubmit job {old}", "--cpus-per-task=2", "one")
        await user.type(" -t")
        await user.press("enter")
        await user.sees("-t has no value")
        await user.type(" 1h")
        await user.press("down", "end")
        await user.type(" two")
        await user.press("enter")
        await user.sees("Submit job.sh?", "second copy")
        await user.press("R")
        await user.sees("got one two")
        new = user.app.screen.job.job.id
    assert [job_field(old, "State"), job_field(new, "TimeLimit")] == ["CANCELLED", "1:00:00"]


async def test_the_remedy_for_a_script_takes_one_key_and_a_yes(sandbox, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/bash\n#SBATCH --mem=1G\necho MemoryError; exit 1\n")
    old = clusterq_json("submit", "job.sh")["job_id"]
    wait_for_state(old, "FAILED")
    async with using(ClusterqApp(open_job=old)) as user:
        await user.sees("Why it ended")
        await user.press("d")
        await user.sees("apply the fix")
        await user.press("s")
        await user.sees("Submit job.sh?", "sbatch --mem=2G job.sh")
        await user.press("y")
        await user.until(lambda: getattr(user.app.screen, "job", None) and user.app.screen.job.job.id != old)
        assert job_field(user.app.screen.job.job.id, "MinMemory") == "2G"


async def test_a_launcher_and_its_options_are_chosen_in_the_form(sandbox, tmp_path):
    (tmp_path / "fsdp.yaml").write_text("distributed_type: FSDP")
    old = clusterq_json("submit", "--launcher=accelerate", "--directive=--hold", "--", "true")["job_id"]
    async with using(ClusterqApp(open_job=old)) as user:
        await user.sees("resubmit")
        await user.press("e")
        await user.sees(f"job {old} again")
        await fill(user, "launch.launcher_flags", "--config_file fsdp.yam")
        await user.sees("✗ accelerate's config")
        await user.press("enter", "end", "l", "enter")
        await user.sees("Ready to submit")
