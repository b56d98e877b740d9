"""Building a plan, checking it, and submitting it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from clusterq.base.errors import BadInput, SlurmUnreachable
from clusterq.base.findings import Finding, errors_in, require_no_errors
from clusterq.base.units import format_duration
from clusterq.plan.defaults import Defaults
from clusterq.plan.draft import Draft
from clusterq.plan.links import Links
from clusterq.plan.merge import nest, stack
from clusterq.plan.model import WORKLOADS
from clusterq.plan.outputs import with_output_followed
from clusterq.plan.profile import Profile
from clusterq.plan.stages import has_stages
from clusterq.plan.storage import Values, read_values
from clusterq.plan.sweep.expansion import first_run, is_sweep
from clusterq.plan.sweep.outputs import with_logs_of
from clusterq.plan.template_catalogue import read_template
from clusterq.preflight.account import binding_limits, within_limits
from clusterq.preflight.checks import check_cluster
from clusterq.preflight.chosen_partition import check_chosen_partition
from clusterq.preflight.files import check_shared
from clusterq.preflight.limits import check_limits
from clusterq.preflight.memory import MemoryNeeds
from clusterq.preflight.queue_room import check_queue_room
from clusterq.preflight.shapes import Shape, ShapeSearch
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.record import Run
from clusterq.runs.store import default_runs_dir
from clusterq.runs.submit import submit_draft
from clusterq.runs.tracking import cluster_name
from clusterq.services.chains.linking import link, relink
from clusterq.services.chains.makers import Maker
from clusterq.services.checked import Checked as Checked
from clusterq.services.export_folders import (
    check_folder_is_free,
    check_folder_is_shared,
    own_folder,
    with_likely_folder,
)
from clusterq.services.gpu_shape import in_best_shape
from clusterq.services.sweeps.checking import PlannedRun, check_sweep, check_sweep_locally
from clusterq.services.sweeps.limit import jobs_ahead_of_rerun
from clusterq.services.sweeps.membership import check_membership, member_after
from clusterq.services.sweeps.submitting import submit_sweep
from clusterq.slurm.accounting import AccountLimits, read_account_limits
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.jobs import current_user
from clusterq.slurm.reader import read_cluster
from clusterq.workloads import checks
from clusterq.workloads.draft import make_draft, with_values
from clusterq.workloads.table import workload_of


@dataclass
class Planner:
    """Plans for one site. What it reads from Slurm it keeps, so a form can use one for every edit."""

    profile: Profile = field(default_factory=Profile)
    cluster: Cluster | None = None
    # The run that is being repeated, if one is.
    earlier: Run | None = None
    # The parameters of the sweep's run that is being planned, if one is.
    params: dict[str, str] = field(default_factory=dict)
    # The stages before this one, while a chain is checked.
    planned: dict[str, Maker] = field(default_factory=dict)
    # What the `after` of one plan came to. Only a planner that `linked` returns has any.
    links: Links | None = None
    # Whether to leave Slurm and the hub unasked.
    is_local_only: bool = False
    # The code that its jobs get, unless each is to take its own.
    snapshot: Snapshot | None = None

    @property
    def runs_dir(self) -> Path:
        return self.profile.runs_dir or default_runs_dir()

    @cached_property
    def account_limits(self) -> AccountLimits | None:
        return read_account_limits(current_user(), cluster_name())

    @property
    def known_account_limits(self) -> AccountLimits | None:
        """Return the limits only if they have been read already."""
        return vars(self).get("account_limits")

    def connect(self) -> Cluster:
        self.cluster = self.cluster or read_cluster()
        return self.cluster

    def draft(self, values: Values, needs: MemoryNeeds | None = None) -> Draft:
        """Complete a partial plan without asking Slurm, or raise BadInput. `needs` may raise its defaults."""
        values = first_run(values)
        draft = self._draft_within_limits(values, {})
        if needs:
            wanted = needs.wanted_resources(draft.plan)
            if raised := {key: value for key, value in wanted.items() if key in draft.defaulted}:
                draft = self._draft_within_limits(values, raised)
        return with_likely_folder(replace(draft, links=self.links or Links()), self.earlier)

    def linked(self, values: Values, *, needs_slurm: bool = True) -> tuple["Planner", Values, list[Finding]]:
        """Look up the jobs that a plan comes after. Return a planner for that plan, its values, and what to say."""
        if self.earlier and self.earlier.plan_path.exists() and values.get("output_path"):
            values = with_output_followed(values, read_values(self.earlier.plan_path))
        if self.links or not values.get("after"):
            return self, values, []
        if self.is_local_only and not set(self.draft(values).plan.after) <= self.planned.keys():
            return self, values, []
        try:
            found = link(values, self.draft(values).plan, self.earlier, self.planned)
        except SlurmUnreachable:
            if needs_slurm:
                raise
            return self, values, []
        return self.for_one_plan(links=found.links), found.values, found.findings

    def for_one_plan(self, **changes: Any) -> "Planner":
        """Return a changed copy. Slurm is read first, so that the two share its answers."""
        with suppress(SlurmUnreachable):
            if not self.is_local_only:
                self.connect()
                self.account_limits  # noqa: B018
        planner = copy(self)
        vars(planner).update(changes)
        return planner

    def _draft_within_limits(self, values: Values, raised: Defaults) -> Draft:
        values = stack(values, nest(raised))
        draft = make_draft(values, self.profile, self.cluster)
        draft = replace(draft, defaulted=[*draft.defaulted, *raised])
        if not self.cluster:
            return draft
        partitions = self.cluster.partitions_named(draft.plan.resources.partition)
        if not (self.known_account_limits and partitions):
            return draft
        limits = binding_limits(draft.plan.resources, partitions[0], self.known_account_limits)
        # Only defaults are lowered to fit. What the user gave stays as it is.
        caps = {}
        for key, value in within_limits(draft.plan, limits).items():
            if key in draft.defaulted:
                caps[key] = value
        if not caps:
            return draft
        capped = make_draft(stack(values, nest(caps)), self.profile, self.cluster)
        return replace(capped, defaulted=draft.defaulted)

    def check_locally(self, values: Values) -> Checked:
        """Run the checks that are quick enough for every key press."""
        if is_sweep(values):
            return check_sweep_locally(values, self._check_run_locally)
        draft = self.draft(values)
        findings = checks.check_locally(draft, self.runs_dir, self.params.values())
        if self.snapshot:
            findings = self.snapshot.without_faults_of_today(draft.plan, findings)
        return Checked(draft, findings)

    def check(self, values: Values, *, thorough: bool = False, needs_slurm: bool = True) -> Checked:
        """Run every check. Local errors end it unless `thorough`, so that bad input is told at once."""
        if is_sweep(values):
            values = with_logs_of(self.profile.plan_values, values)
            check_run = partial(self.check_run, thorough=thorough, needs_slurm=needs_slurm)
            return self.with_room_checked(
                check_sweep(values, check_run, self._check_run_locally, thorough=thorough)
            )
        checked = self._check_one(values, thorough=thorough, needs_slurm=needs_slurm)
        about_sweep = check_membership(self.earlier, checked.draft.plan)
        return replace(checked, findings=[*about_sweep, *checked.findings])

    def _check_one(self, values: Values, *, thorough: bool, needs_slurm: bool) -> Checked:
        planner, values, about_waits = self.linked(values, needs_slurm=needs_slurm)
        check = partial(planner._check_as_drafted, thorough=thorough, needs_slurm=needs_slurm)
        as_drafted = check(values)
        checked = in_best_shape(values, as_drafted, planner.cluster, planner.shapes, check)
        about_partition = []
        if planner.cluster and not planner.is_local_only and not errors_in(checked.findings):
            with suppress(SlurmUnreachable):
                about_partition = check_chosen_partition(checked.draft, planner.cluster)
        return replace(checked, findings=[*about_waits, *about_partition, *checked.findings])

    def check_run(self, run: PlannedRun, *, thorough: bool, needs_slurm: bool = True) -> Checked:
        """Check one run of a sweep."""
        planner = self.for_one_plan(earlier=run.earlier, params=run.member.params)
        return planner._check_one(run.values, thorough=thorough, needs_slurm=needs_slurm)

    def with_room_checked(self, checked: Checked) -> Checked:
        """Add a finding if the queue does not take as many jobs as the sweep has runs."""
        if not self.cluster or not checked.sweep or errors_in(checked.findings):
            return checked
        requests = [run.checked.draft.plan.resources for run in checked.sweep.runs]
        about_room = check_queue_room(requests, self.cluster, self.account_limits)
        return replace(checked, findings=[*checked.findings, *about_room])

    def _check_run_locally(self, run: PlannedRun) -> Checked:
        planner = copy(self)
        planner.earlier, planner.params = run.earlier, run.member.params
        return planner.check_locally(run.values)

    def _check_as_drafted(self, values: Values, *, thorough: bool, needs_slurm: bool) -> Checked:
        local = self.check_locally(values)
        if self.is_local_only or (errors_in(local.findings) and not thorough):
            return local
        findings = list(dict.fromkeys([*local.findings, *checks.check_named_conda(local.draft)]))
        about_cluster = []
        try:
            cluster, account_limits = self.connect(), self.account_limits
            draft = self.draft(values)
            about_cluster = check_cluster(draft.plan, cluster, account_limits)
            findings += about_cluster
            findings += check_shared("run folder", self.runs_dir, "Set runs_dir in the site profile.")
            findings += check_folder_is_shared(draft)
            findings += check_folder_is_free(draft, self.earlier)
        except SlurmUnreachable as error:
            if needs_slurm:
                raise
            draft, fix = local.draft, "The script lacks the CPUs and memory that the cluster would decide."
            findings.append(Finding("slurm", "warning", error.cause, fix))
        if errors_in(findings):
            return Checked(draft, findings)
        about_inputs, needs, pins = workload_of(draft.plan).inspect(draft)
        draft = with_values(draft, pins)
        findings += about_inputs
        if not needs:
            return Checked(draft, findings)
        if self.cluster:
            needs = needs.at_site(self.cluster, self.profile.gpu_memory_gib)
            sized = with_values(self.draft(values, needs), pins)
            if sized.plan != draft.plan:
                # The model raised the time or the memory, so the cluster is asked about those.
                findings = [finding for finding in findings if finding not in about_cluster]
                findings += check_cluster(sized.plan, self.cluster, self.known_account_limits)
                draft = sized
            findings += needs.check_fit(draft.plan)
        return Checked(draft, findings, needs.estimate(draft.plan), needs)

    def submit(
        self,
        checked: Checked,
        *,
        force: bool = False,
        sbatch_options: Sequence[str] = (),
        replaces_earlier: bool = False,
    ) -> Run:
        if not force:
            require_no_errors(checked.findings)
        if checked.sweep:
            return submit_sweep(checked.sweep, self.snapshot, sbatch_options)[0]
        memory_bytes = checked.memory.total if checked.memory else None
        member = member_after(self.earlier, checked.draft.plan)
        behind: Sequence[str] = ()
        if member and self.earlier:
            behind = jobs_ahead_of_rerun(self.earlier, replaces=replaces_earlier)
        linked = relink(checked.draft, checked.findings)
        with own_folder(linked, self.earlier, replaces_earlier=replaces_earlier) as draft:
            return submit_draft(
                draft, memory_bytes, sbatch_options, self.snapshot, member=member, behind=behind
            )

    def shapes(
        self,
        values: Values,
        total_gpus: int | None = None,
        partitions: str | None = None,
        gpu_type: str | None = None,
    ) -> list[Shape]:
        """Return the ways to run the job. `total_gpus` defaults to what suits the model, or else the plan's."""
        planner, values, _ = self.linked(first_run(values))
        if planner is not self:
            return planner.shapes(values, total_gpus, partitions, gpu_type)
        cluster, account_limits = self.connect(), self.account_limits
        draft = self.draft(values)
        total_gpus = total_gpus or draft.gpus_to_place
        findings, needs, _ = workload_of(draft.plan).inspect(draft)
        if findings and not needs:
            # The inputs could not be read. Unless they are wrong, the user's own number of GPUs will do.
            if errors_in(findings):
                raise BadInput(findings[0].message, findings[0].fix)
            if not total_gpus:
                raise BadInput(findings[0].message, "Give --gpus instead.")
        if not needs and not total_gpus:
            total_gpus = draft.plan.resources.nodes * (draft.plan.resources.gpus_per_node or 1)
        if needs:
            needs = needs.at_site(cluster, self.profile.gpu_memory_gib)
        return ShapeSearch(
            values,
            partial(self.draft, needs=needs),
            cluster,
            account_limits,
            needs,
            total_gpus,
            partitions,
            gpu_type,
        ).shapes()


def shapes_for_request(planner: Planner, values: Values) -> list[Shape]:
    """Keep to the partition, GPU type and GPU count that the request names; a profile's do not narrow it."""
    values = first_run(values)
    if has_stages(values):
        raise BadInput(
            "The plan has stages, and this takes one job.", "`clusterq check` shows each stage's size."
        )
    if not any(values.get(name) for name in WORKLOADS):
        if not {"gpus", "nodes", "gpus_per_node"} & set(values.get("resources", {})):
            raise BadInput("There is nothing to fit.", "Give --model, --gpus or a plan.")
        values = stack(values, {"command": ["true"]})
    resources = make_draft(values, Profile(), None).plan.resources
    for finding in check_limits(planner.draft(values).plan, planner.connect()):
        if finding.rule == "unknown-partition":
            raise BadInput(finding.message, finding.fix)
    total_gpus = None
    if {"gpus", "gpus_per_node"} & set(values.get("resources", {})):
        total_gpus = resources.nodes * (resources.gpus_per_node or 1)
    return planner.shapes(
        values, total_gpus, values.get("resources", {}).get("partition"), resources.gpu_type
    )


def starting_values(plan_file: Path | None = None, template: str | None = None) -> Values:
    return stack(read_template(template) if template else {}, read_values(plan_file) if plan_file else {})


def describe_start(shape: Shape) -> str:
    if shape.waits_for:
        return "waits"
    if shape.start is None:
        return "now" if shape.free_now else "unknown"
    wait = shape.start - time.time()
    if wait < 30:
        return "now" if shape.free_now else "soon"
    # Slurm puts the start a year ahead when a job in the way has no time limit.
    if wait > 360 * 86400:
        return "unknown"
    return f"in {format_duration(wait)}"
