"""The checks that had to wait for earlier jobs. A job's script runs them first of all, on its own node.

python -m clusterq.services.chains.at_start RUN_DIRECTORY
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.files import write_json
from clusterq.base.findings import Finding, errors_in
from clusterq.plan.draft import Draft
from clusterq.plan.links import Links
from clusterq.plan.merge import merge, nest, without
from clusterq.plan.model import Plan
from clusterq.plan.outputs import is_within
from clusterq.plan.profile import Profile
from clusterq.plan.script.gate import REFUSED_STATUS
from clusterq.plan.secrets import redact
from clusterq.plan.storage import Values, validate
from clusterq.runs.chain_links import read_links, save_links, why_checks_are_needed
from clusterq.runs.record import Run
from clusterq.services.chains.makers import RULE, check_written, maker_at
from clusterq.services.chains.stored_plan import store_plan, with_latest_outputs
from clusterq.services.export_of_job import SOURCE_KEYS, values_from_report
from clusterq.workloads.table import workload_of
from clusterq_ptq.spec import run_files

# The stand-ins for these, at the submit, could not follow from inputs that did not exist.
_FOLLOW_THE_INPUTS = ("quantize.code_page",)


def check_inputs(run: Run) -> list[Finding]:
    """Complete the run's plan from what the earlier jobs left, and return what the checks find."""
    links = read_links(run.folder)
    if links.is_parked:
        fix = "Resubmit this job, and it waits for that one."
        return [Finding(RULE, "error", why_checks_are_needed(links), fix)]
    # The script runs these checks only where a record was stored, and a damaged one reads as none.
    if links == Links():
        raise ClusterqError(f"{run.folder / run_files.CHAIN} is damaged.", "")
    values, links = with_latest_outputs(run, links)
    findings = [finding for finding in _check_outputs(links) if finding.rule not in links.forced]
    if not findings:
        try:
            values, findings = _complete(run, _with_export(values, links))
        except BadInput as error:
            findings = [Finding(RULE, "error", error.cause, error.fix)]
    findings = [finding for finding in findings if finding.rule not in links.forced]
    store_plan(run, values)
    # Once they have passed, a requeue does not check them again.
    save_links(run.folder, links if errors_in(findings) else replace(links, awaited=[]))
    return findings


def _check_outputs(links: Links) -> list[Finding]:
    """Return the first of the awaited paths that its job has not written, if there is one."""
    for output, origin in links.inputs.items():
        maker = maker_at(origin)
        for path in links.awaited:
            if maker and is_within(path, output) and (findings := list(check_written(maker, path))):
                return findings
    return []


def _with_export(values: Values, links: Links) -> Values:
    if not links.export_of:
        return values
    quantization = maker_at(links.export_of)
    if not quantization or not quantization.run:
        raise BadInput(
            f"The quantization's run directory {links.export_of} is gone, and its report with it.",
            "Resubmit this job. Give an evaluation its source with --set source=MODEL.",
        )
    unsourced = without(values, SOURCE_KEYS) if "evaluate" in values else values
    return merge(unsourced, values_from_report(quantization.run, values))


def _complete(run: Run, values: Values) -> tuple[Values, list[Finding]]:
    """Run the checks of a bundled workload's inputs, as a submit does. Return the plan with what they settle."""
    plan = validate(Plan, values, "The plan")
    if not plan.bundled:
        return values, []
    workload = workload_of(plan)
    defaults = workload.defaults(plan)
    for key in _FOLLOW_THE_INPUTS:
        table, _, name = key.partition(".")
        if table in values and (key in run.defaulted or name not in values[table]):
            values = merge(values, nest({key: defaults.get(key, "")}))
    plan = validate(Plan, values, "The plan")
    secrets = {name: os.environ[name] for name in plan.runtime.pass_env if name in os.environ}
    draft = Draft(
        plan, workload.program(plan), "", Profile(), run.defaulted, secrets, links=Links(dependency="")
    )
    findings = list(workload.check_request(draft))
    if errors_in(findings):
        return values, findings
    inspection = workload.inspect(draft)
    return merge(values, nest(dict(inspection.pins))), findings + inspection.findings


def main(folder: Path) -> int:
    refusal = folder / run_files.REFUSED_INPUTS
    refusal.unlink(missing_ok=True)
    try:
        findings = check_inputs(Run.load(folder))
    except ClusterqError as error:
        print(f"clusterq: {redact(error.cause)}", file=sys.stderr)
        return 1
    for finding in findings:
        print(
            redact(f"clusterq: {finding.severity}: {finding.message} {finding.fix}".strip()), file=sys.stderr
        )
    errors = errors_in(findings)
    if not errors:
        return 0
    write_json(refusal, {"message": redact(errors[0].message), "fix": redact(errors[0].fix)})
    return REFUSED_STATUS


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
