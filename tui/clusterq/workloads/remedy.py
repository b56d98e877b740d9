"""A change to a plan that may cure a failure."""

from dataclasses import dataclass
from typing import Any

from clusterq.plan.merge import nest


@dataclass(frozen=True)
class Remedy:
    """Changes for an edit or a resubmit: dotted keys of a plan, and their new values."""

    description: str
    changes: dict[str, Any]
    # The job waits, and `edit` can make the changes.
    is_in_place: bool = False

    @property
    def values(self) -> dict[str, Any]:
        """Return the changes as a partial plan, to lay over the run's."""
        return nest(self.changes)
