"""A complete plan with its script, before it is checked."""

import os
from dataclasses import dataclass, field

from clusterq.plan.links import Links
from clusterq.plan.model import Plan
from clusterq.plan.profile import Profile
from clusterq.plan.program import Program


@dataclass(frozen=True)
class Draft:
    plan: Plan
    program: Program
    script: str
    profile: Profile
    # The dotted keys that were filled in, not given.
    defaulted: list[str]
    secrets: dict[str, str] = field(repr=False)
    # The number of GPUs in all, if that is all that was said of the job's shape.
    gpus_to_place: int | None = None
    links: Links = field(default_factory=Links)

    def awaits(self, path: str | None) -> bool:
        """Tell whether an earlier job may yet write this path. Until Slurm is asked, any that is missing may be."""
        if path and self.plan.after and self.links.dependency is None:
            return not os.path.lexists(path)
        return self.links.awaits(path)
