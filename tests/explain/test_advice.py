"""Pending reasons, silent ranks and remedies, for the cases that the sandbox cannot produce."""

import pytest

from clusterq.explain.diagnosis import Diagnosis
from clusterq.explain.failure import diagnose_text
from clusterq.explain.pending import explain_pending, explain_reason
from clusterq.explain.ranks import explain_silence, first_error
from clusterq.explain.remedies import remedy_for
from clusterq.plan.model import Plan
from clusterq.runs.events import RankStatus
from clusterq.runs.tracking import TrackedJob
from clusterq.services.why import resubmit_line
from clusterq.slurm.accounting import AccountLimits, Association, Qos
from clusterq.slurm.cluster import Cluster, Node, Partition
from clusterq.slurm.jobs import Job
from clusterq_ptq.runtime.process import _explain

CLUSTER = Cluster(
    tuple(Node(name, ("IDLE",), ("gpu",), 8, 0, 60_000, 0, ()) for name in ("n1", "n2", "n3")),
    (Partition("gpu", is_default=True, max_seconds=6 * 3600),),
)


@pytest.mark.parametrize(
    ("reason", "kind", "will_start", "words"),
    [
        ("Priority", "queued", True, "ahead of it"),
        ("QOSGrpGRES", "qos-limit", True, "shares its QOS"),
        ("AssocGrpCPURunMinutesLimit", "qos-limit", True, "limit on CPUs"),
        ("AssocGrpBillingMinutes", "qos-limit", False, "budget"),
        ("QOSMaxJobsPerUserLimit", "qos-limit", True, "jobs for one user"),
        ("AssocMaxJobsLimit", "qos-limit", True, "jobs for one user"),
        ("QOSMaxGRESPerJob", "qos-limit", False, "more GPUs"),
        ("QOSMinGRES", "qos-limit", False, "fewer GPUs"),
        ("QOSNotAllowed", "request-unsatisfiable", False, "not valid"),
        ("ReqNodeNotAvail, Reserved for maintenance", "nodes-unavailable", True, "maintenance"),
        ("DependencyNeverSatisfied", "dependency", False, "never"),
        ("launch failed requeued held", "held", False, "hold"),
        ("SomethingNew", "unknown", None, "SomethingNew"),
    ],
)
def test_reasons(reason, kind, will_start, words):
    found = explain_reason(reason)
    assert (found.kind, found.will_start) == (kind, will_start)
    assert words in found.summary


@pytest.mark.parametrize(
    "line",
    [
        "FATAL ERROR: dir_scan: failed to make directory /home/a/enroot/pyxis_31.0/bin, because File exists",
        "[ERROR] File already exists: /home/a/enroot/pyxis_31.0",
    ],
)
def test_nodes_that_unpack_an_image_into_one_folder_are_told_from_a_bad_image(line):
    log = (
        "slurmstepd: error: pyxis: failed to create container filesystem for image: /images/torch.sqsh\n"
        "slurmstepd: error: pyxis:     [INFO] Extracting squashfs filesystem...\n"
        f"slurmstepd: error: pyxis:     {line}\n"
    )
    assert "ENROOT_DATA_PATH" in diagnose_text(log).fix


def test_the_qos_that_limits_is_named():
    association = Association("lab", "", ("short",), "short", {})
    account_limits = AccountLimits("lab", (association,), {"short": Qos({("job", "seconds"): 3600}, ())})
    job = Job(
        "9", "9", "j", "u", "gpu", "PENDING", "QOSMaxWallDurationPerJobLimit", time_limit=7200, qos="short"
    )
    found = explain_pending(job, CLUSTER, account_limits)
    assert found.notes == ("The QOS short allows 01:00:00; the job asks for 02:00:00.",)
    assert found.remedy.values == {"resources": {"time": "01:00:00"}}


def ranks(**of_rank_two):
    usual = {"last_heard": 995, "last_progress": 990, "phase": "calibrate", "done": 5, "total": 9}
    return [
        RankStatus(rank, 4, f"n{rank // 2 + 1}", **usual | (of_rank_two if rank == 2 else {}))
        for rank in range(4)
    ]


def test_the_rank_that_stopped():
    assert explain_silence(ranks(), now=1000) is None
    found = explain_silence(ranks(last_heard=800), now=1000)
    assert (found.kind, found.rank, found.host) == ("rank-silent", 2, "n2")
    assert explain_silence(ranks(), now=2000).rank is None


def test_the_rank_that_is_alive_but_behind():
    stalled = ranks(done=4, last_progress=980)
    for status in stalled:
        status.last_heard = 1995
    assert explain_silence(stalled, now=2000).rank == 2


def test_an_error_event_counts_unless_it_is_a_lost_peer():
    statuses = ranks(error="CUDA out of memory. Lower --batch-size.")
    statuses[0].error, statuses[0].last_heard = "RuntimeError: Connection closed by peer", 900
    found = first_error(statuses)
    assert (found.kind, found.rank, found.host) == ("cuda-oom", 2, "n2")


@pytest.mark.parametrize(
    ("remedy_name", "plan", "changes"),
    [
        ("more-time", {"resources": {"time": "4:00:00"}}, {"resources.time": "06:00:00"}),
        ("more-time", {"resources": {"time": "6:00:00"}}, None),
        ("more-memory", {"resources": {"mem": "40G"}}, {"resources.mem": "60000M"}),
        ("more-memory", {"resources": {"mem": "0"}}, None),
        ("without-node", {"resources": {"exclude": "n1"}}, {"resources.exclude": "n1,n2"}),
        ("without-node", {"resources": {"nodes": 3}}, None),
        ("smaller-batch", {"command": [], "quantize": {"model": "m"}}, {"quantize.batch_size": 2}),
        (
            "smaller-batch",
            {"command": ["t.py", "--batch-size", "8"]},
            {"command": ["t.py", "--batch-size", "4"]},
        ),
        (
            "smaller-batch",
            {"command": ["t.py", "--micro_batch_size=2"]},
            {"command": ["t.py", "--micro_batch_size=1"]},
        ),
        ("smaller-batch", {"command": ["t.py", "--batch-size=1"]}, None),
        ("smaller-batch", {}, None),
    ],
)
def test_remedies_stay_within_what_the_cluster_has(remedy_name, plan, changes):
    found = Diagnosis("any", "", host="n2", remedy_name=remedy_name)
    remedy = remedy_for(found, Plan.model_validate({"command": ["t.py"]} | plan), CLUSTER, None)
    assert (remedy and remedy.changes) == changes


@pytest.mark.parametrize(
    ("phase", "flags"),
    [
        ("load", "--nodes=2"),
        ("calibrate", "--batch-size=2"),
        ("evaluate", "--no-eval"),
        ("verify", "--no-eval --no-verify"),
    ],
)
def test_the_remedy_for_the_payloads_memory_follows_its_phase(phase, flags):
    found = diagnose_text(
        f"clusterq_ptq: error: {_explain(RuntimeError('CUDA out of memory. Tried'), phase)}"
    )
    remedy = remedy_for(found, Plan.model_validate({"quantize": {"model": "m"}}), CLUSTER, None)
    ended = TrackedJob(Job("7", "7", "ptq", "me", "gpu", "FAILED"), None, "run")
    assert (found.kind, resubmit_line(ended, remedy)) == ("cuda-oom", f"clusterq resubmit 7 {flags}")
