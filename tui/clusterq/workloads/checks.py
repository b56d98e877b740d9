"""The checks that need no controller: those that suit any job, with the workload's own among them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, Severity, errors_in
from clusterq.plan.draft import Draft
from clusterq.plan.paths import is_local
from clusterq.preflight import credentials, files, launcher, runtime, unexpanded, wording
from clusterq.preflight.conda import find_conda_prefix
from clusterq.workloads.table import workload_of

# Findings that say the request itself is wrong, as opposed to this cluster not granting it.
BAD_INPUT_RULES = frozenset(
    """
    block-size dataset export-dir gpu-type image launcher log-path missing-packages missing-path model mount nemo-file
    own-directive server-option placeholder recipe token-in-plan missing-program unexpanded-variable unknown-partition
    after earlier-output same-output
    """.split()
)


def check_locally(draft: Draft, runs_dir: Path, literal: Collection[str] = ()) -> list[Finding]:
    """Check what the local disk tells. This is quick enough for every key press.

    The `literal` texts are a sweep's values, in which nothing is meant to be filled in or expanded.
    """
    plan, workload = draft.plan, workload_of(draft.plan)
    exposed = list(credentials.check_credentials(draft))
    # Any other finding might repeat the token.
    if errors_in(exposed):
        return exposed
    # Every other finding about a placeholder or a variable would be noise.
    for check in (wording.check_placeholders, unexpanded.check_variables):
        if unfilled := list(check(plan, literal)):
            return unfilled
    return [
        *exposed,
        *files.check_inputs(draft),
        *workload.check_request(draft),
        *files.check_log_paths(plan, runs_dir),
        *wording.check_launch(plan),
        *launcher.check_launcher(plan),
        *runtime.check_environment(draft),
        *workload.check_software(draft),
        *runtime.check_container(plan, draft.program, runs_dir),
    ]


def check_named_conda(draft: Draft) -> list[Finding]:
    """Ask conda for the environment's folder, which takes too long for a key press, and then check what is in it."""
    plan, environment = draft.plan, draft.plan.runtime
    # A module may bring another conda than the one that is here.
    if not environment.conda or is_local(environment.conda) or environment.modules:
        return []
    try:
        prefix = find_conda_prefix(environment.conda)
    except BadInput as error:
        # The job that it waits for may be the one that makes the environment.
        severity: Severity = "warning" if plan.waits_for_jobs else "error"
        return [Finding("missing-path", severity, error.cause, error.fix)]
    if not prefix:
        return []
    located = plan.model_copy(update={"runtime": environment.model_copy(update={"conda": str(prefix)})})
    return list(workload_of(plan).check_software(replace(draft, plan=located)))
