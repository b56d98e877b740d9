"""Times with units, beside Slurm's own spellings."""

import pytest

from clusterq.base.errors import BadInput
from clusterq.plan.flag_values import flags_as_values
from clusterq.plan.model import Plan
from clusterq.plan.storage import validate
from clusterq.sbatch.overrides import from_flags


def plan_with(**tables):
    return validate(Plan, {"command": ["true"], **tables}, "The plan")


@pytest.mark.parametrize(
    ("typed", "for_slurm"),
    [
        ("2h", "02:00:00"),
        ("90m", "01:30:00"),
        ("1h30m", "01:30:00"),
        ("2d", "2-00:00:00"),
        ("1.5H", "01:30:00"),
        ("1d 12h", "1-12:00:00"),
        ("45min", "00:45:00"),
        ("2 hours", "02:00:00"),
        ("1w", "7-00:00:00"),
        ("30s", "00:00:30"),
        *((same, same) for same in ("90", "1:30", "1:30:00", "2-00", "0", "UNLIMITED")),
    ],
)
def test_a_time_limit_reaches_slurm_in_its_own_spelling(typed, for_slurm):
    assert plan_with(resources={"time": typed}).resources.time == for_slurm
    (option,) = from_flags(flags_as_values({"resources.time": typed}))
    assert option.value == for_slurm


@pytest.mark.parametrize("typed", ["0h", "0.1s", "1h30", "30m1h", "2h2h", "h", "-2h", "2y", "1.5"])
def test_a_time_that_is_unclear_or_would_mean_no_limit_is_refused(typed):
    with pytest.raises(BadInput, match="such as 2h"):
        plan_with(resources={"time": typed})


def test_keys_in_seconds_take_units_too():
    requeue = plan_with(requeue={"warn_seconds": "5m", "hang_seconds": "600"}).requeue
    assert (requeue.warn_seconds, requeue.hang_seconds) == (300, 600)
    with pytest.raises(BadInput, match="warn_seconds must be"):
        plan_with(requeue={"warn_seconds": "2d"})
    assert plan_with(command=[], quantize={"model": "a/b", "save_every": "10m"}).quantize.save_every == 600
    assert plan_with(command=[], comm_test={"timeout": "2m"}).comm_test.timeout == 120
