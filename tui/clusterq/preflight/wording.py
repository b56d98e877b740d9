"""Checks of a plan's text: what was left unfilled, and settings that fight the launch."""

import re
from collections.abc import Collection, Iterator

from clusterq.base.findings import Finding
from clusterq.plan.model import Plan
from clusterq.plan.storage import plan_values
from clusterq.plan.texts import texts_in

# Commands and shell hold such brackets for reasons of their own, so there only the templates' form counts.
_FREE_TEXT = (
    "command",
    "body",
    "runtime.setup",
    "runtime.env",
    "launch.nsys_flags",
    "launch.metric_patterns",
)
_TEMPLATE_MARK = re.compile(r"<fill in[^>]*>")
_PLACEHOLDER = re.compile(
    r"<[A-Za-z][\w :,.-]*>|(?<![$%q])\{[A-Za-z_][\w-]*}|^/path/to/.*|\byour_\w+|[xX]{5,}"
)
_OWN_DIRECTIVES = {
    "--output": "resources.output",
    "--error": "resources.error",
    "--array": "resources.array",
    "--chdir": "launch.workdir",
    "--wait": "--follow",
}


def check_placeholders(plan: Plan, literal: Collection[str] = ()) -> Iterator[Finding]:
    for key, text in texts_in({**plan_values(plan), "description": None}):
        pattern = _TEMPLATE_MARK if key.startswith(_FREE_TEXT) else _PLACEHOLDER
        match = pattern.search(text)
        if not match or any(match[0] in value for value in literal):
            continue
        fix = f"Give it with --set {key}=VALUE."
        if key == "command":
            fix = "Edit the plan, or give the command after --."
        yield Finding("placeholder", "error", f"{key} still holds the placeholder {match[0]}.", fix)


def check_launch(plan: Plan) -> Iterator[Finding]:
    if "CUDA_VISIBLE_DEVICES" in plan.runtime.env and plan.resources.gpu_request != "none":
        message = "CUDA_VISIBLE_DEVICES would override the GPUs that Slurm assigns."
        yield Finding("visible-devices", "warning", message, "Remove it, and use --gpus-per-node.")
    if plan.resources.gpu_directives and not plan.body:
        directive = plan.resources.gpu_directives[0]
        message = f"With {directive} as an extra directive, ranks, CPUs and memory would not follow the GPUs."
        yield Finding("own-directive", "error", message, "Use -N and --gpus-per-node instead.")
    has_short_form = any(directive.startswith("-M") for directive in plan.resources.directives)
    if has_short_form or plan.resources.has_directive("--clusters", "--cluster"):
        message = "The job may go to another cluster than the one that its checks and defaults come from."
        yield Finding("other-cluster", "warning", message, "Choose the cluster with SLURM_CLUSTERS instead.")
    for directive, instead in _OWN_DIRECTIVES.items():
        if plan.resources.has_directive(directive):
            message = f"clusterq cannot follow a job that has {directive} as an extra directive."
            yield Finding("own-directive", "error", message, f"Use {instead} instead.")
