"""What stands beside the form: the script, the verdict of the checks, and the shapes."""

import shlex
from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from clusterq.app.widgets.choice import Choice
from clusterq.app.widgets.spans import Cell
from clusterq.app.widgets.table import Column
from clusterq.app.wording import facts, problems
from clusterq.base.findings import Finding, errors_in
from clusterq.base.text import params_in_words, printable
from clusterq.base.units import counted, format_bytes, limit_in_words
from clusterq.plan.model import Plan
from clusterq.preflight.memory import MemoryEstimate
from clusterq.preflight.shapes import Shape
from clusterq.runs.code.snapshot import Snapshot
from clusterq.services.code import describe_code
from clusterq.services.planning import Checked, describe_start
from clusterq.slurm.arrays import array_size

_RUNS_LISTED = 6
_WORST_FIRST = ("error", "warning", "note")


def shape_in_words(shape: Shape) -> str:
    return f"{counted(shape.nodes, 'node')} x {shape.gpus_per_node} {shape.gpu_type or 'GPU'}"


def _start(shape: Shape) -> Cell:
    start = "blocked" if shape.waits_for else describe_start(shape)
    return [(start, "green" if start == "now" else "yellow")]


def _memory(shape: Shape) -> str:
    if not shape.memory_bytes:
        return ""
    needed = format_bytes(shape.memory_bytes)
    return f"{needed} of {format_bytes(shape.gpu_memory_bytes)}" if shape.gpu_memory_bytes else needed


SHAPE_COLUMNS: list[Column[Shape]] = [
    Column("PARTITION", lambda shape: shape.partition, 9, share=1),
    Column("SHAPE", shape_in_words, 18, share=1),
    Column("STARTS", _start, 13),
    Column("MEMORY A GPU", _memory, 22, needs=70),
]


START_COLUMNS: list[Column[Choice]] = [
    Column("", lambda start: start.label, 22),
    Column("", lambda start: [(start.summary, "dim")], 20, share=1),
]


def findings_view(findings: list[Finding]) -> RenderableType:
    ordered = sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.severity))
    return problems((finding.severity, finding.message, finding.fix) for finding in ordered)


def verdict_view(findings: list[Finding], memory: MemoryEstimate | None, waiting: str) -> RenderableType:
    """`waiting` names the checks that have not answered yet."""
    parts: list[RenderableType] = [findings_view(findings)] if findings else []
    if waiting:
        parts.append(Text(f"… {waiting}", "dim"))
    elif not errors_in(findings) and all(finding.rule != "incomplete" for finding in findings):
        parts.append(Text("✓ Ready to submit.", "green"))
    if memory:
        detail = f"{format_bytes(memory.activations)} of activations"
        if memory.weights:
            detail = f"{format_bytes(memory.weights)} of weights, {detail}"
        parts.append(
            Text.assemble("≈ ", (format_bytes(memory.total), "bold"), " a rank", (f": {detail}", "dim"))
        )
    return Group(*parts)


def size_in_words(plan: Plan) -> str:
    resources = plan.resources
    gpus = counted(resources.gpus_per_node or 0, f"{resources.gpu_type} GPU" if resources.gpu_type else "GPU")
    where = f"partition {resources.partition}" if resources.partition else "the default partition"
    return f"{counted(resources.nodes, 'node')} x {gpus} in {where}"


def _sweep_facts(checked: Checked, troubles: Mapping[int, str]) -> list[tuple[str, object]]:
    sweep = checked.sweep
    if not sweep:
        return []
    limit = f", at most {sweep.max_running} at once" if sweep.max_running else ""
    lines: list[tuple[str, object]] = [("Sweep", f"{counted(sweep.size, 'run')}{limit}")]
    for run in sweep.runs[:_RUNS_LISTED]:
        params, trouble = params_in_words(run.member.params), troubles.get(run.member.position, "")
        lines.append(("", Text.assemble(printable(params), (f"  {trouble}".rstrip(), "red"))))
    if sweep.size > _RUNS_LISTED:
        lines.append(("", f"and {sweep.size - _RUNS_LISTED:,} more"))
    if sweep.size > 1:
        lines.append(("First run", params_in_words(sweep.runs[0].member.params)))
    return lines


def submission_view(
    checked: Checked,
    old_job: str = "",
    snapshot: Snapshot | None = None,
    troubles: Mapping[int, str] | None = None,
) -> RenderableType:
    """`old_job` says what becomes of the job that the plan came from, and `troubles` why each run is rerun."""
    plan, job = checked.draft.plan, checked.draft.plan.quantize
    array = plan.resources.array
    summary = facts(
        [
            *_sweep_facts(checked, troubles or {}),
            ("Model", job and job.model),
            ("Recipe", job and job.recipe),
            ("Export", job and job.export_dir),
            ("Command", shlex.join(plan.command)),
            ("Code", describe_code(plan, snapshot)),
            ("Runs in", checked.environment),
            ("Size", size_in_words(plan)),
            ("Array", array and f"{counted(array_size(array), 'task')} of that size: {array}"),
            ("After", ", ".join(plan.after)),
            ("Output", not job and plan.output_path),
            ("Waits for", plan.resources.dependency),
            ("Time limit", plan.resources.time and limit_in_words(plan.resources.time)),
            ("Account", plan.resources.account),
            ("Memory", checked.memory and f"about {format_bytes(checked.memory.total)} a rank"),
            ("Old job", old_job and Text(printable(old_job), "yellow")),
        ]
    )
    return Group(summary, "", findings_view(checked.findings)) if checked.findings else summary
