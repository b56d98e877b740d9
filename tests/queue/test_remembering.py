"""What `resubmit` keeps of the changes that scontrol made, on a cluster without accounting."""

from support.cluster import reconfigure, slurm, wait_until
from support.queue import call, call_json, held, resubmitted


def test_changes_outlive_slurms_memory_and_its_own_choices_are_none(own_sandbox):
    reconfigure(own_sandbox, "MinJobAge=2\n")
    unseen, listed, cancelled = (held()["job_id"] for _ in range(3))
    chosen = held("-pall,gpu", "--directive=--time-min=1")["job_id"]
    running = held(shell="scontrol update JobId=$SLURM_JOB_ID TimeLimit=33")["job_id"]
    array = held("--array=1-3")["job_id"]
    slurm("scontrol", "update", f"JobId={listed}", "TimeLimit=70", "Gres=gpu:2")
    call("jobs")
    slurm("scancel", listed)
    slurm("scontrol", "update", f"JobId={cancelled}", "MinMemoryNode=2048", "ExcNodeList=h100-1")
    call("cancel", cancelled)
    slurm("scontrol", "update", f"JobId={unseen}", "TimeLimit=20", "NumNodes=2-2", "MinMemoryNode=1536")
    slurm("scontrol", "update", f"JobId={array}_2", "TimeLimit=9")
    slurm("scontrol", "release", ",".join([unseen, chosen, running, array]))
    wait_until(lambda: not slurm("squeue", "--noheader", "--states=all"), seconds=240)

    assert {"time": "00:20:00", "nodes": 2, "mem": "1536M"}.items() <= resubmitted(unseen).items()
    assert resubmitted(unseen, "-t5")["time"] == "5"
    assert "time 00:20:00" in call("resubmit", unseen, "--dry-run").stderr
    assert {"time": "01:10:00", "gpus_per_node": 2, "mem": "64000M"}.items() <= resubmitted(listed).items()
    assert {"mem": "2048M", "exclude": "h100-1"}.items() <= resubmitted(cancelled).items()
    assert resubmitted(running)["time"] == "00:33:00"
    assert [resubmitted(f"{array}_{task}")["time"] for task in (1, 2)] == ["04:00:00", "00:09:00"]
    assert resubmitted(chosen)["partition"] == "all,gpu"
    assert "It keeps" not in call("resubmit", chosen, "--dry-run").stderr
    assert "partition" not in resubmitted(unseen)
    assert {job["job_id"]: job["gpus"] for job in call_json("jobs")}[listed] == 2
