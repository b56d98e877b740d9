"""Whatever one field of a run's files holds, the other runs are compared, and the output is valid."""

import io
import json
import math

import pytest

from clusterq.services.compare import export
from clusterq.services.compare.columns import columns_of, in_order, winners
from clusterq.views.compare import plots
from clusterq.views.compare.cells import cell
from support.compared import compared, ended_run, quantization

ODD_VALUES = [None, True, -1, 10**400, math.nan, -math.inf, "=x", [1], {"a": []}]


def damaged(value):
    """Yield the value with one part of it replaced at a time."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: other} for other in damaged(inner))
    elif isinstance(value, list):
        yield from ([other] for other in damaged(value[0]))


def show_in_every_way(found):
    json.dumps(export.as_json(found, found.runs, found.metrics), allow_nan=False)
    export.as_csv(io.StringIO(), found, found.runs, found.metrics)
    for column in columns_of(found, found.metrics):
        winners(found, column)
        for run in in_order(found, column):
            cell(column, run)
    plots.size_plot(found.runs, {}, "kl", 10)


@pytest.mark.parametrize("name", ["report.json", "evaluation.json", "exit.json"])
def test_one_odd_field(name):
    good = quantization(1, "fp8", 800, 0.02)
    if name == "evaluation.json":
        scores = {"scores": [{"task": "arc", "metric": "acc", "export": 0.58}]}
        bad = ended_run(2, {"evaluate": {"model": "m"}}, files={name: scores}, workload="evaluate")
    else:
        bad = quantization(2, "w4a16", 400, 0.1)
    whole = json.loads((bad.folder / name).read_text())
    if name == "report.json":
        whole |= {"source": {"revision": "abcdef123", "adapter": "a"}, "perplexity": {"after": 9.5}}
    for content in damaged(whole):
        (bad.folder / name).write_text(json.dumps(content))
        found = compared(good, bad)
        assert found.runs[0].scores["kl"].last == 0.02, content
        show_in_every_way(found)
