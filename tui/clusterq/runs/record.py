"""One run directory. docs/run-directory.md states the format."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.slurm.jobs import Job

# The login node's clock and the controller's.
_CLOCK_SKEW = 600


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    created: float
    cluster: str
    user: str
    workload: str  # quantize, comm_test, command, body or script
    script: str  # The path that sbatch was given.
    workdir: str
    stdout: str  # A pattern, as for sbatch.
    stderr: str = ""
    partition: str = ""
    nodes: int = 0
    gpus: int = 0
    array: str = ""  # As for sbatch.
    # None until sbatch has answered. If it never did, the job may exist all the same.
    job_id: str | None = None
    # The plan's keys that clusterq filled in.
    defaulted: list[str] = field(default_factory=list)
    estimated_memory_bytes: int | None = None

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "run.json"
        stored = read_json(path)
        if stored is None:
            raise ClusterqError(f"{folder} is no run directory: it has no run.json.", "Check the path.")
        known = {item.name: item.type for item in fields(cls) if item.name != "folder"}
        values = {key: stored[key] for key in known if key in stored}
        wrong = [key for key, value in values.items() if not _is_a(value, known[key])]
        try:
            if not wrong:
                return cls(folder=folder, **values)._where_it_is_now()
        except TypeError:
            wrong = [key for key in known if key not in values]
        raise ClusterqError(
            f"{path} is damaged: {wrong[0]} is missing or wrong.", "Restore it or delete its folder."
        )

    def _where_it_is_now(self) -> Self:
        """A run directory that was moved or copied took its logs with it."""
        made_in, now_in = (
            f"{folder}/".replace("%", "%%") for folder in (Path(self.script).parent, self.folder)
        )
        if self.workload == "script" or made_in == now_in:
            return self
        return replace(
            self, stdout=self.stdout.replace(made_in, now_in), stderr=self.stderr.replace(made_in, now_in)
        )

    def save(self) -> None:
        write_json(
            self.folder / "run.json", {key: value for key, value in asdict(self).items() if key != "folder"}
        )

    def confirmed_as(self, job_id: str) -> Self:
        run = replace(self, job_id=job_id)
        run.save()
        return run

    @property
    def plan_path(self) -> Path:
        return self.folder / "plan.toml"

    def report(self) -> dict[str, Any] | None:
        return read_json(self.folder / "report.json")

    def is_job(self, job: Job) -> bool:
        """Whether this run made that job. The id alone does not tell: Slurm reuses ids."""
        if self.job_id not in (None, job.parent_id):
            return False
        if job.submitted and job.submitted < self.created - _CLOCK_SKEW:
            return False
        if job.command:
            return job.command == self.script or job.command.startswith(f"{self.script} ")
        return self.job_id is not None and job.name == self.name


def _is_a(value: object, kind: Any) -> bool:
    return isinstance(value, {float: int | float, list[str]: list}.get(kind, kind))
