"""Checking, importing and submitting a hand-written sbatch script."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import SlurmUnreachable
from clusterq.base.findings import Finding, errors_in, require_no_errors
from clusterq.plan.links import Links
from clusterq.plan.merge import merge
from clusterq.plan.model import Launch, Plan
from clusterq.plan.profile import Profile
from clusterq.plan.storage import Values, plan_values
from clusterq.plan.values import as_references
from clusterq.preflight.account import check_accounts
from clusterq.preflight.limits import check_limits, waits_for_repairs
from clusterq.preflight.waiting import check_wait
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.record import Run
from clusterq.runs.script_call import ScriptCall
from clusterq.runs.submit_script import require_trackable, submit_script
from clusterq.runs.tracking import cluster_name
from clusterq.sbatch import overrides
from clusterq.sbatch.gpu_total import with_shape
from clusterq.sbatch.importer.convert import import_source
from clusterq.sbatch.importer.resources import import_resources
from clusterq.sbatch.inputs import variables_read
from clusterq.sbatch.lint import lint
from clusterq.sbatch.options import SlurmOption
from clusterq.sbatch.rules.places import missing_folders
from clusterq.sbatch.script import Script
from clusterq.sbatch.secrets import without_real_secrets
from clusterq.sbatch.source import Source, read_source
from clusterq.slurm import sbatch
from clusterq.slurm.accounting import read_account_limits
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.commands import SlurmAbsent, SlurmRefused
from clusterq.slurm.jobs import current_user
from clusterq.slurm.reader import read_cluster

# The options that each of the cluster's findings is about, to give it a line.
_ABOUT = {
    "unknown-partition": ("partition",),
    "partition-state": ("partition",),
    "time-limit": ("time",),
    "node-count": ("nodes",),
    "nodes-down": ("nodes",),
    "cpus": ("cpus-per-task",),
    "memory": ("mem",),
    "gpu-type": ("gpus-per-node", "gres"),
    "gpu-count": ("gpus-per-node", "gres"),
}
# With one of these, sbatch cannot tell anything about the request.
_REFUSED_ANYWAY = ("shebang", "encoding", "line-endings", "invalid-directive", "placeholder")


class ImportedScript(NamedTuple):
    values: Values
    # One sentence for each thing that was not understood, or that the plan does differently.
    not_understood: list[str]


@dataclass(frozen=True)
class CheckedScript:
    path: Path
    script: Script
    # For sbatch's command line.
    options: list[SlurmOption]
    findings: list[Finding]
    asked_cluster: bool
    # The script is a kept copy, and not what the file at `path` holds.
    is_copy: bool = False
    links: Links = field(default_factory=Links)

    @property
    def shown(self) -> str:
        """Return the script's text, without tokens."""
        return without_real_secrets(self.script.source.raw).decode(errors="replace")


def import_script(path: Path) -> ImportedScript:
    """Turn a script into the values of a valid plan, or raise BadInput."""
    imported = import_source(read_source(path), path.name)
    # Through the model, for its order of keys.
    values = plan_values(Plan.model_validate(imported.values))
    return ImportedScript(values, [str(remark) for remark in imported.remarks])


def check_script(
    path: Path, flags: Values | None = None, *, ask_cluster: bool = True, source: Source | None = None
) -> CheckedScript:
    """Find the script's own faults and, where Slurm answers, what this cluster would not grant."""
    flags, source = flags or {}, source or read_source(path)
    as_written = Script(source, overrides.from_environment(os.environ)) if flags.get("resources") else None
    if as_written and flags["resources"].get("gpus"):
        flags = with_shape(flags, as_written.request, partial(_cluster_if_any, ask_cluster))
    options = overrides.from_flags(
        overrides.in_scripts_words(flags, as_written.request) if as_written else flags
    )
    script = Script(source, [*overrides.from_environment(os.environ), *options])
    findings, asked = lint(script, opens_files=True), False
    if ask_cluster and not any(finding.rule in _REFUSED_ANYWAY for finding in errors_in(findings)):
        try:
            findings, asked = [*findings, *_cluster_findings(script, options)], True
        except SlurmAbsent:
            pass
        except SlurmUnreachable as error:
            findings.append(
                Finding("not-checked", "note", f"{error.cause} The cluster's limits were not checked.", "", 1)
            )
    return CheckedScript(
        path, script, options, sorted(findings, key=lambda finding: finding.line or 0), asked
    )


def _cluster_if_any(may_ask: bool) -> Cluster:
    with suppress(SlurmUnreachable):
        if may_ask:
            return read_cluster()
    return Cluster((), ())


def check_for_submit(
    path: Path, flags: Values, source: Source | None = None, earlier: Run | None = None
) -> CheckedScript:
    """Check the script and the jobs that it is to come after. `earlier` is the run that is repeated, if one is."""
    flags = dict(flags)
    after = as_references(flags.pop("after", []))
    checked = check_script(path, flags, source=source)
    require_trackable(checked.script)
    if not after:
        return checked
    from clusterq.services.chains.linking import waits_for

    waits = waits_for(after, checked.script.request.value("dependency"), earlier)
    return replace(checked, links=waits.links, findings=[*waits.findings, *checked.findings])


def _cluster_findings(script: Script, options: list[SlurmOption]) -> Iterator[Finding]:
    request, first_line = script.request, next(iter(script.header.lines), 1)
    findings: list[Finding] = []
    if not script.is_heterogeneous and "clusters" not in request:
        values = import_resources(list(request.options.values())).values
        plan, cluster = Plan.model_validate({**values, "body": "true"}), read_cluster()
        for finding in check_limits(plan, cluster):
            if finding.rule != "node-count" or request.nodes:
                findings.append(finding)
        account_limits = read_account_limits(current_user(), cluster_name())
        findings += check_accounts(plan, cluster, account_limits)
        if not errors_in(findings):
            findings += check_wait(plan, cluster, account_limits)
    yield from missing_folders(script)
    for finding in findings:
        # A finding points at the first directive that it is about, or else at the start of the header.
        line = first_line
        for name in _ABOUT.get(finding.rule, (finding.rule,)):
            if name in request and request.options[name].line:
                line = request.options[name].line
                break
        yield replace(finding, line=line)
    if errors_in(findings) or waits_for_repairs(findings):
        return
    # The directives alone, so that the body goes nowhere.
    directives = [script.lines[number - 1] for number in script.header.lines]
    try:
        sbatch.estimate_start(directives, [option.word for option in options], sbatch.environ_as_typed())
    except SlurmRefused as refusal:
        yield Finding(
            "sbatch", "error", refusal.cause, "Change the directives to suit this cluster.", first_line
        )


def submit_checked(
    checked: CheckedScript,
    profile: Profile,
    arguments: Sequence[str] = (),
    *,
    force: bool = False,
    agent: bool | None = None,
    freeze: bool | None = None,
    snapshot: Snapshot | None = None,
    sbatch_options: Sequence[str] = (),
) -> Run:
    """Submit the script unchanged. Of the profile, only the place for runs and the two switches apply."""
    if not force:
        require_no_errors(checked.findings)
    usual = Launch.model_validate(merge(profile.plan_values).get("launch", {}))
    call = ScriptCall(
        script=str(checked.path.absolute()) if checked.path.name else "",
        folder=str(Path.cwd()),
        # The next submit may come from a shell without these variables.
        options=[option.word for option in (*overrides.from_environment(os.environ), *checked.options)],
        arguments=list(arguments),
        agent=usual.agent if agent is None else agent,
        freeze=usual.freeze if freeze is None else freeze,
        variables=[name for name in variables_read(checked.script.source.raw) if name in os.environ],
    )
    return submit_script(
        call,
        checked.script,
        profile.runs_dir,
        is_copy=checked.is_copy,
        sbatch_options=sbatch_options,
        snapshot=snapshot,
        links=checked.links,
    )
