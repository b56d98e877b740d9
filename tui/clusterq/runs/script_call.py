"""How sbatch was called for a user's own script, which is what it takes to submit it again."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Self

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.stored import has_fields
from clusterq.plan.secrets import hide_credentials
from clusterq_ptq.spec import run_files


@dataclass(frozen=True)
class ScriptCall:
    # The user's file, even if a copy of it had to be submitted. Empty for `--wrap` and for standard input.
    script: str
    # Where sbatch ran.
    folder: str
    # Its options, each as one word. Those that came from SBATCH_ variables are among them.
    options: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    # None leaves these to the profile.
    agent: bool | None = None
    freeze: bool | None = None
    # The names of the variables that the script reads and was given, if they are known. Values may be secret.
    variables: list[str] | None = None

    def save(self, run_dir: Path) -> None:
        options, arguments = (list(map(hide_credentials, words)) for words in (self.options, self.arguments))
        stored = asdict(replace(self, options=options, arguments=arguments))
        write_json(run_dir / run_files.SCRIPT_CALL, stored, private=True)

    @classmethod
    def load(cls, run_dir: Path) -> Self | None:
        """Return None where the file is missing or damaged."""
        with suppress(ClusterqError):
            stored = read_json(run_dir / run_files.SCRIPT_CALL) or {}
            stored.setdefault("variables", None)
            if has_fields(stored, cls.__annotations__):
                return cls(*(stored[item.name] for item in fields(cls)))
        return None
