"""What ties a job to the jobs before it. The plan says whom it comes after; this is what that came to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from clusterq.plan.outputs import is_within


class Awaited(NamedTuple):
    """A job that has to succeed first."""

    # What the plan calls it: a job's or a sweep's id or, until it is submitted, a stage's name.
    name: str
    # The run directory of its first attempt, or its sweep's folder. A job that is not clusterq's has none.
    origin: str = ""
    # Those of an array's tasks, or of a sweep's positions, that count. Empty means all.
    tasks: str = ""


@dataclass(frozen=True)
class Links:
    after: list[Awaited] = field(default_factory=list)
    # Each earlier job's output that the plan names, with that job's origin.
    inputs: dict[str, str] = field(default_factory=dict)
    # The paths that earlier jobs may yet write. They are checked when the job starts.
    awaited: list[str] = field(default_factory=list)
    # The origin of the quantization whose report completes the plan, as under --from.
    export_of: str = ""
    # The rules whose errors the user overrode at the submit, and that so do not stop the job at its start.
    forced: list[str] = field(default_factory=list)
    # Whether clusterq holds it, since it waits for a job that failed and that Slurm cannot wait for.
    is_parked: bool = False

    # The rest concerns one submit, and is not stored.
    # The terms that `after` adds to the dependency. It is None as long as Slurm has not been asked.
    dependency: str | None = None
    # Those of the awaited paths that exist, and that no earlier job claims. They are checked now too.
    doubtful: list[str] = field(default_factory=list)
    # A model that is likely to have the size of the one that is awaited.
    stand_in: str = ""

    def awaits(self, path: str | None) -> bool:
        return bool(path) and any(is_within(str(path), awaited) for awaited in self.awaited)

    def with_waits(self, options: list[str], own_dependency: str | None) -> list[str]:
        """Add to sbatch's options. They go over the directives, whose jobs may have ended or been run again."""
        if not self.after:
            return options
        for option in options:
            if option.startswith("--dependency="):
                own_dependency = option.partition("=")[2]
        dependency = ",".join(filter(None, [own_dependency, self.dependency]))
        options = [*options, f"--dependency={dependency}", "--kill-on-invalid-dep=no"]
        return [*options, "--hold"] if self.is_parked else options
