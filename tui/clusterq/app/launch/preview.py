"""What the form comes to at each key press, without asking Slurm or the hub."""

import re
from dataclasses import dataclass

from clusterq.app.launch.form import NEEDS, PlanForm, field_of, flattened
from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.plan.draft import Draft
from clusterq.plan.secrets import redact
from clusterq.preflight.memory import MemoryEstimate
from clusterq.services.planning import Checked, Planner
from clusterq.slurm.cluster import Cluster


@dataclass(frozen=True)
class Preview:
    draft: Draft | None
    findings: list[Finding]
    wrong_key: str | None = None
    memory: MemoryEstimate | None = None

    def defaults(self, cluster: Cluster | None) -> dict[str, str]:
        """Return what each field comes to when it is left empty."""
        plan = self.draft.plan.model_dump(exclude_none=True) if self.draft else {}
        if cluster and plan and (default := cluster.partitions_named(None)):
            plan["resources"].setdefault("partition", default[0].name)
        return {key: field_of(key).as_text(value) for key, value in flattened(plan) if value != []}


def preview(form: PlanForm, planner: Planner, earlier: Checked | None = None) -> Preview:
    """Check the form on this machine alone. What an `earlier` check learnt of the same model gives the memory."""
    try:
        if form.missing:
            key, stand_in, request = NEEDS[form.workload]
            draft = planner.draft(form.with_text(key, stand_in).values())
            return Preview(draft, [Finding("incomplete", "note", request)])
        checked = planner.check_locally(form.values())
        if checked.holds_credential:
            return Preview(None, checked.findings, _field_named(checked.findings[0].message, form))
        plan = checked.draft.plan
        if earlier and earlier.needs and earlier.needs.applies_to(plan):
            return Preview(checked.draft, checked.findings, memory=earlier.needs.estimate(plan))
        return Preview(checked.draft, checked.findings)
    except ClusterqError as error:
        message = redact(error.cause).removeprefix("The plan: ")
        finding = Finding("plan", "error", message, redact(error.fix))
        return Preview(None, [finding], _field_named(error.cause, form))


def _field_named(message: str, form: PlanForm) -> str | None:
    return next((word for word in re.findall(r"[\w.-]*\w", message) if word in form.texts), None)
