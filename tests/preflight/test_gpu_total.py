"""--gpus: exactly so many GPUs, in a shape that the cluster has. The sandbox has 2 x 2 h100 and 1 x 4 a100."""

from pathlib import Path

import pytest

from clusterq.base.errors import BadInput
from clusterq.base.findings import errors_in
from clusterq.plan.merge import stack
from clusterq.plan.profile import Profile
from clusterq.runs.record import Run
from clusterq.services.plan_of_run import rerun
from clusterq.services.planning import Planner
from clusterq.services.scripts import check_script
from support.cluster import clusterq, job_field, reconfigure, slurm, submit_shell, wait_for_state

JOB = {"command": ["true"], "launch": {"launcher": "srun"}}


def asking(**resources):
    return stack(JOB, {"resources": resources})


def shape_of(draft):
    resources = draft.plan.resources
    return resources.nodes, resources.gpus_per_node


@pytest.mark.parametrize(
    ("resources", "shape"),
    [
        ({"gpus": 16}, (2, 8)),
        ({"gpus": "h100:12"}, (2, 6)),
        ({"gpus": 0}, (1, 0)),
        ({"gpus": 16, "nodes": 4}, (4, 4)),
        ({"gpus": 16, "gpus_per_node": 2}, (8, 2)),
        ({"gpus": 6, "nodelist": "n[1-3]"}, (3, 2)),
        ({"gpus": 4, "nodes": 2, "gpus_per_node": 2}, (2, 2)),
    ],
)
def test_the_shape_multiplies_to_the_number(resources, shape):
    draft = Planner().draft(asking(**resources))
    assert shape_of(draft) == shape
    assert draft.plan.resources.gpus is None


@pytest.mark.parametrize(
    ("resources", "said"),
    [
        ({"gpus": 7, "nodes": 2}, "--gpus 6 or 8, or drop -N"),
        ({"gpus": 2, "gpus_per_node": 4}, "--gpus 4, or drop --gpus-per-node"),
        ({"gpus": 0, "gpus_per_node": 4}, "cannot be made"),
        ({"gpus": 2, "gpus_per_node": 0}, "cannot be made"),
        ({"gpus": 8, "nodes": 2, "gpus_per_node": 2}, "2 nodes x 2 is 4"),
        ({"gpus": 2, "directives": ["--gpus-per-task=1"]}, "directive counts"),
        ({"gpus": "h100"}, "resources.gpus must be"),
        ({"gpus": "h100:"}, "resources.gpus must be"),
    ],
)
def test_numbers_that_disagree_are_refused(resources, said):
    with pytest.raises(BadInput, match=said):
        Planner().draft(asking(**resources))


def test_the_number_replaces_a_lower_layers_shape_and_a_whole_shape_the_number():
    site = Planner(Profile(plan_values={"resources": {"nodes": 3, "gpus_per_node": 4}}))
    assert shape_of(site.draft(asking(gpus=8))) == (2, 4)
    assert shape_of(site.draft(stack(asking(gpus=8), asking(nodes=1)))) == (1, 8)
    assert shape_of(site.draft(stack(asking(gpus=8), asking(nodes=1, gpus_per_node=2)))) == (1, 2)


def test_the_shape_suits_the_cluster(sandbox):
    planner = Planner()

    def placed(**resources):
        checked = planner.check(asking(**resources))
        assert not errors_in(checked.findings)
        return checked.draft.plan.resources.gpu_type, *shape_of(checked.draft)

    def refusal(**resources):
        (error,) = errors_in(planner.check(asking(**resources)).findings)
        return f"{error.message} {error.fix}"

    assert placed(gpus=2) == ("h100", 1, 2)
    assert placed(gpus=4) == ("h100", 2, 2)
    assert placed(gpus=3) == ("a100", 1, 3)
    assert placed(gpus="a100:4") == placed(gpus=4, exclude="h100-1") == ("a100", 1, 4)
    assert "--gpus 2 or 4." in refusal(gpus=3, partition="gpu")
    assert "--gpus 2 or 4." in refusal(gpus="h100:3")
    assert "different types: a100, h100" in planner.check(asking(gpus=6)).findings[-1].message
    assert "exactly 64 GPUs" in refusal(gpus=64)
    assert "no GPUs of type b200" in refusal(gpus="b200:2")
    assert "no partition nope" in refusal(gpus=2, partition="nope")


def test_a_job_leaves_the_default_partition_only_with_a_word_and_on_the_same_terms(own_sandbox):
    def told(**resources):
        (finding,) = [
            item for item in Planner().check(asking(**resources)).findings if "artition" in item.message
        ]
        return finding.severity, finding.message

    assert told(nodes=3) == (
        "note",
        "The default partition gpu has too few nodes that suit the job, so it goes to all.",
    )
    assert told(nodes=3, gpus_per_node=0)[0] == "error"
    config = own_sandbox.folder / "slurm.conf"
    config.write_text(config.read_text().replace("Name=all", "Name=all TRESBillingWeights=CPU=9"))
    reconfigure(own_sandbox, "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n")
    for mode_of_default, drawback in (("CANCEL", "billed"), ("OFF", "preempted")):
        slurm("scontrol", "update", "PartitionName=gpu", f"PreemptMode={mode_of_default}")
        for resources, severity in (({"nodes": 3}, "error"), ({"gpu_type": "a100"}, "warning")):
            found = told(**resources)
            assert (found[0], drawback in found[1]) == (severity, True)
    assert [item.rule for item in errors_in(Planner().check(asking(gpus=6)).findings)] == ["chosen-partition"]
    assert not errors_in(Planner().check(asking(nodes=3, partition="all")).findings)


def test_it_spreads_to_start_now_and_a_resubmit_chooses_anew(sandbox):
    busy = slurm("sbatch", "--parsable", "-N2", "--gpus-per-node=1", "-t60", "--wrap=sleep 600")
    wait_for_state(busy, "RUNNING")
    assert shape_of(Planner().check({"shell": True, "resources": {"gpus": 2}}).draft) == (1, 2)
    job = submit_shell("sleep 600", "--gpus", "2", "-t", "1h30m")
    assert "starts sooner" in job["findings"][-1]["message"]
    wait_for_state(job["job_id"], "RUNNING")
    assert [job_field(job["job_id"], field) for field in ("NumNodes", "TimeLimit")] == ["2", "1:30:00"]

    run = Run.load(Path(job["run_dir"]))
    for changes, shape in (({}, (2, 1)), ({"gpus": "a100:4"}, (1, 4)), ({"nodes": 1}, (1, 1))):
        again = rerun(run, {"resources": changes})
        checked = again.planner.check(again.values)
        assert (shape_of(checked.draft), errors_in(checked.findings)) == (shape, [])


@pytest.mark.parametrize(
    ("directives", "gpus", "options"),
    [
        ("--gres=gpu:h100:2", 4, "--nodes=2 --gres=gpu:h100:2"),
        ("-N2 --gpus-per-node=2", 1, "--nodes=1 --gpus-per-node=1"),
        ("-N1 --gpus=1", 2, "--nodes=2 --gpus-per-node=1 --gpus=2"),
        ("-t5", 4, "--nodes=2 --gpus-per-node=2"),
    ],
)
def test_a_script_keeps_its_way_of_asking(sandbox, directives, gpus, options):
    script = Path("job.sh")
    script.write_text(f"#!/bin/bash\n#SBATCH {directives}\nsrun hostname\n")
    checked = check_script(script, {"resources": {"gpus": gpus}})
    assert " ".join(option.word for option in checked.options) == options
    assert not errors_in(checked.findings)


def test_a_scripts_total_follows_the_gpus_of_a_node(sandbox):
    Path("job.sh").write_text("#!/bin/bash\n#SBATCH -N2 --gpus=2\nsrun hostname\n")
    checked = check_script(Path("job.sh"), {"resources": {"gpus_per_node": 2}})
    assert [option.word for option in checked.options] == ["--gpus-per-node=2", "--gpus=4"]
    assert not errors_in(checked.findings)


def test_check_takes_the_number(sandbox):
    Path("job.sh").write_text("#!/bin/bash\n#SBATCH --gpus-per-node=2\nsrun hostname\n")
    assert "asks for 4" in clusterq("check", "job.sh", "--gpus", "8", status=1).stdout
