"""The name of every file in a run directory. docs/run-directory.md says what each holds.

clusterq, the batch script and the payload all write there, so the names stand in the one part that all can import.
Where a function takes a number, it also takes a shell variable, a pattern of Slurm's or a glob.
"""

# Written by clusterq.
RUN = "run.json"
GROUP = "group.json"
PLAN = "plan.toml"
SCRIPT = "job.sbatch"
SCRIPT_CALL = "sbatch.json"
LEASE = "lease"
UNRELEASED = "unreleased.json"
PAYLOAD = "payload"
CODE = "code"
CODE_RECORD = "code.json"
CODE_TOOLS = f"{CODE}/.clusterq"
CODE_DIFF = f"{CODE_TOOLS}/uncommitted.diff"
OUTCOME = "outcome.json"
PART_OUTCOMES = "parts.json"
REPLACED_BY = "replaced.json"
CHAIN = "chain.json"
RELATIONS = "relations.jsonl"
UNCHECKED_INPUTS = "unchecked-inputs"
REFUSED_INPUTS = "refused-inputs.json"
OWN_PYTHON_PATH = "own-python-path"
AMENDMENTS = "amendments.jsonl"

# Written by the batch script, and by the launchers and tools that it starts.
EXIT = "exit.json"
SLURM_RECORD = "slurm.txt"
RANK_LOGS = "ranks"
LINGER = "linger"
PACKAGES = "packages"
NSYS_PROFILES = "nsys"

# Written by the hook of a frozen job, which has these names of its own. The marks lie beside the run directories.
INSTALLED = "installed"
WRITTEN_MARKS = ".written"

# Written by the payload.
EVENTS = "events"
REPORT = "report.json"
API_KEY = "api-key"
SERVER = "server.json"
EVALUATION = "evaluation.json"
LM_EVAL_OUTPUT = "lm-eval"


def task_exit(task: str) -> str:
    """Return the name that an array's task has for `EXIT`."""
    return f"exit-{task}.json"


def task_slurm_record(task: str) -> str:
    """Return the name that an array's task has for `SLURM_RECORD`."""
    return f"slurm-{task}.txt"


def earlier_exits(exit_file: str) -> str:
    """Return the name of the file to which a requeued job appends the exit record of its last attempt."""
    return f"{exit_file}.earlier"


def stdout_log(task: str = "") -> str:
    """Return the name of the log that Slurm writes for a job, or for one task of an array."""
    return f"job-{task}.log" if task else "job.log"


def stderr_log(task: str = "") -> str:
    return f"job-{task}.err" if task else "job.err"


def rank_events(rank: int | str) -> str:
    return f"{EVENTS}/rank-{rank}.jsonl"


def warning_marker(attempt: str) -> str:
    """Return the name of the file that shows that an attempt's ranks got the warning signal."""
    return f"{RANK_LOGS}/warned-{attempt}"
