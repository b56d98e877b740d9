"""The jobs that an edited job comes after. They become a part of the one update, as its dependency."""

from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.plan.links import Links
from clusterq.plan.values import as_references
from clusterq.runs.amendments import Changes
from clusterq.runs.chain_links import own_terms, read_links
from clusterq.services.chains.linking import waits_for
from clusterq.services.editing.targets import Target
from clusterq.slurm.dependencies import parse_dependency


class After(NamedTuple):
    links: Links
    # All that Slurm is to wait for.
    dependency: str
    findings: list[Finding]


def new_after(target: Target, asked: Changes) -> After | None:
    """Return None if the edit leaves it as it is.

    `--after` keeps the terms that `-d` gave. `-d` by itself is the whole dependency, and so ends any `--after`.
    """
    run, own = target.tracked.run, asked.get("resources.dependency")
    if "after" not in asked and (own is None or not run or not read_links(run.folder).after):
        return None
    if own is None:
        present = parse_dependency(target.record.request["dependency"])
        own = str(own_terms(run, present) if run else present)
    references = as_references(asked.get("after", []))
    waits = waits_for(references, own if references else None)
    if errors := errors_in(waits.findings):
        raise BadInput(errors[0].message, errors[0].fix.partition(" With --force")[0])
    return After(waits.links, ",".join(filter(None, [own, waits.links.dependency])), waits.findings)
