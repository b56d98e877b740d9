"""The strings of real clusters, each with its right answer."""

import pytest

from clusterq.base.units import parse_duration
from clusterq.slurm.dependencies import parse_dependency
from clusterq.slurm.gres import count_gpus, parse_gpus
from clusterq.slurm.jobs import Job
from clusterq.slurm.log_pattern import expand_log_pattern
from clusterq.slurm.scontrol import parse_nodes
from support.plans import node

LONG = "gpu:a100:2(S:2,7),nsight:no_consume:1,pfsdir:scratch:no_consume:1"
GRES = [
    ("(null)", "gpu:0", {}),
    ("(null)", "(null)", {}),
    ("gpu:0", "gpu:0", {}),
    ("tmp:844G", "", {}),
    ("gpu:2", "gpu:1", {"gpu": (2, 1)}),
    ("gpu:8", "gpu:(null):0(IDX:N/A)", {"gpu": (8, 8)}),
    ("gpu:4(S:0-1)", "gpu:(null):4(IDX:0-3)", {"gpu": (4, 0)}),
    ("gpu:nvidia_gb200:4(S:0-3)", "gpu:nvidia_gb200:1(IDX:0)", {"nvidia_gb200": (4, 3)}),
    ("gpu:NVlink_A100_40GB:3(S:0-1)", "gpu:NVlink_A100_40GB:2(IDX:0,2)", {"NVlink_A100_40GB": (3, 1)}),
    (
        "gpu:tesla_v100-sxm3-32gb:16",
        "gpu:tesla_v100-sxm3-32gb:16(IDX:0-15)",
        {"tesla_v100-sxm3-32gb": (16, 0)},
    ),
    (
        "gpu:nvidia_a100_1g.5gb:21(S:0-1)",
        "gpu:nvidia_a100_1g.5gb:0(IDX:N/A)",
        {"nvidia_a100_1g.5gb": (21, 21)},
    ),
    ("gpu:a:2,gpu:b:2", "gpu:a:0(IDX:N/A),gpu:b:1(IDX:2)", {"a": (2, 2), "b": (2, 1)}),
    ("gpu:1080ti:1,gpu:3090:3", "gpu:3090:1(IDX:1),gpu:1080ti:1(IDX:0)", {"1080ti": (1, 0), "3090": (3, 2)}),
    ("gpu:mi210:2", "gpu:mi210:2", {"mi210": (2, 0)}),
    (LONG, "nsight:0,gpu:a100:2(IDX:0-1),pfsdir:scratch:0", {"a100": (2, 0)}),
    ("gpu:a100:4", "gpu:a100:3(IDX:0,2-3),mps:0", {"a100": (4, 1)}),
    ("gpu:h200:4(S:0),VramPerGpu:no_consume:141G", "", {"h200": (4, 4)}),
    ("gpu:A100:2(S:0-15),gpumem:A100:no_consume:80G", "", {"A100": (2, 2)}),
    ("gpu:4,shard:20", "gpu:1(IDX:0),shard:8(-/5,5/5,3/5,0/5)", {"gpu": (4, 1)}),
    (
        "gpu:a:1,gpu:b:1,shard:8",
        "gpu:a:0(IDX:N/A),gpu:b:0(IDX:N/A),shard:(null):1(0/4,1/4)",
        {"a": (1, 1), "b": (1, 0)},
    ),
    ("gpu:h100:4", "gpu:3", {"h100": (4, 1)}),
]


@pytest.mark.parametrize(("gres", "used", "expected"), GRES)
def test_total_and_free_gpus(gres, used, expected):
    assert {gpus.type: (gpus.total, gpus.unallocated) for gpus in parse_gpus(gres, used)} == expected


def test_shares_without_device_detail_give_an_upper_bound():
    (gpus,) = parse_gpus("gpu:4,mps:400", "gpu:1,mps:150")
    assert (gpus.unallocated, gpus.used_is_lower_bound) == (2, True)


def test_mig_slices_are_not_whole_gpus():
    mixed = node(gres="gpu:a100:1,gpu:a100_1g.5gb:7")
    assert (mixed.free_gpus(), mixed.free_gpus("a100_1g.5gb")) == (1, 7)


@pytest.mark.parametrize(
    ("tres", "count"),
    [
        ("cpu=1,mem=1G", 0),
        ("cpu=8,gres/gpu=3", 3),
        ("gres/gpu:a100=1,gres/gpu=1", 1),
        ("gres/gpu:a=1,gres/gpu:b=2", 3),
        ("gres/gpumem=80G,gres/gpuutil=100", 0),
        ("gpu:v100:2", 2),
        ("gres:gpu:2", 2),
        ("gres:gpu:3090:2", 2),
        ("gres/gpu:8", 8),
        ("gres/gpu:h100:1", 1),
        ("gres/gpu", 1),
        ("N/A", 0),
    ],
)
def test_a_jobs_gpus(tres, count):
    assert count_gpus(tres) == count


@pytest.mark.parametrize(
    ("state", "availability"),
    [
        *((state, "free") for state in ("IDLE", "MIXED", "IDLE+CLOUD", "MIXED+DYNAMIC_NORM")),
        ("ALLOCATED", "stranded"),
        *(
            (f"IDLE+{flag}", "unavailable")
            for flag in ("DRAIN", "FAIL", "INVALID_REG", "NOT_RESPONDING", "BLOCKED")
        ),
        *(
            (state, "unavailable")
            for state in ("MIXED+DRAIN", "DOWN", "FUTURE", "IDLE*", "IDLE+MAINTENANCE+RESERVED")
        ),
        *((f"MIXED+{flag}", "unavailable") for flag in ("REBOOT_REQUESTED", "REBOOT_ISSUED")),
        ("IDLE+CLOUD+POWERED_DOWN", "on_demand"),
        ("MIXED+CLOUD+NOT_RESPONDING+POWERING_UP", "on_demand"),
        ("IDLE+POWERING_DOWN", "busy"),
        ("IDLE+COMPLETING", "busy"),
        ("IDLE+PLANNED", "planned"),
        ("IDLE+RESERVED", "reserved"),
    ],
)
def test_only_a_schedulable_node_has_free_gpus(state, availability):
    (parsed,) = parse_nodes(
        f"NodeName=n1\n   CPUTot=8 CPULoad=N/A\n   Gres=gpu:4\n   RealMemory=10\n   State={state}\n"
    )
    assert parsed.availability == availability
    assert parsed.free_gpus() == (4 if availability == "free" else 0)


@pytest.mark.parametrize("used", [{"cpus_used": 64}, {"memory_used_mib": 512000}])
def test_gpus_without_a_cpu_or_memory_beside_them_are_not_free(used):
    assert node(state=("MIXED",), **used).free_gpus() == 0


def test_free_text_in_a_node_is_not_taken_for_fields():
    (parsed,) = parse_nodes(
        "NodeName=n1\n   OS=Linux State=X\n   State=DOWN\n   Reason=bad Gres=gpu:9 [root@now]\n"
    )
    assert (parsed.state, parsed.gpus, parsed.reason) == (("DOWN",), (), "bad Gres=gpu:9 [root@now]")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("15", 900),
        ("4:59", 299),
        ("17:22:49", 62569),
        ("13-06:37:11", 1147031),
        ("0-01:00", 3600),
        ("2-0", 172800),
    ]
    + [(word, None) for word in ("UNLIMITED", "infinite", "NOT_SET", "INVALID", "n/a", "")],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("job_id", "pattern", "path"),
    [
        ("12", "", "/w/slurm-12.out"),
        ("10_2", "", "/w/slurm-10_2.out"),
        ("10_[3-9%2]", "%A-%a", "/w/10-3"),
        ("12", "/l/%u/%x-%5j-%N.100%%", "/l/me/run-00012-d001.100%"),
        ("12", r"a\%j", "/w/a%j"),
    ],
)
def test_log_patterns(job_id, pattern, path):
    job = Job(job_id, "12", "run", "me", "gpu", "RUNNING", nodelist="d[001-032,040],f1", workdir="/w")
    assert str(expand_log_pattern(pattern, job)) == path


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("afterok:12_*(unfulfilled),after:13+5(failed)", "afterok:12,after:13+5"),
        ("afterok:12:13_4?singleton(unfulfilled)", "afterok:12?afterok:13_4?singleton"),
    ],
)
def test_a_dependency_has_a_term_for_each_job(text, terms):
    assert str(parse_dependency(text)) == terms
