"""The Plan: the one description of a job. A field that is None is left to a default or to Slurm."""

import re
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)

from clusterq.base.units import counted, parse_duration, parse_memory_mib
from clusterq.plan.launchers import DEFAULT_LAUNCHER, LAUNCHERS
from clusterq.plan.launchers.base import Launcher, join_option_values
from clusterq.plan.metric_patterns import check_metric_pattern
from clusterq.plan.payload_fields import payload_fields
from clusterq.plan.values import (
    CommandOption,
    Count,
    Duration,
    Line,
    Memory,
    Seconds,
    Text,
    Variable,
    as_references,
    not_a_truth_value,
)
from clusterq_ptq.spec.export_jobs import EvaluateSettings, ServeSettings
from clusterq_ptq.spec.options import CommTestSettings, QuantizeSettings
from clusterq_ptq.spec.servers import JupyterSettings, TensorBoardSettings


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Resources(Section):
    """What sbatch is asked for, under sbatch's names."""

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    # GPUs in all. A draft has nodes and GPUs on each in its place.
    gpus: Annotated[int, Field(ge=0, le=1_000_000), BeforeValidator(not_a_truth_value)] | None = None
    nodes: Count = 1
    gpus_per_node: Annotated[int, Field(ge=0, le=1024)] | None = None
    gpu_type: Line | None = None
    gpu_request: Literal["gpus-per-node", "gres", "constraint", "none"] = "gpus-per-node"
    ntasks_per_node: Count | None = None
    cpus_per_task: Count | None = None
    mem: Memory | None = None
    time: Duration | None = None
    constraint: Line | None = None
    exclusive: bool = False
    exclude: Line | None = None
    nodelist: Line | None = None
    reservation: Line | None = None
    dependency: Line | None = None
    array: Line | None = None
    mail_user: Line | None = None
    mail_type: Line | None = None
    output: Line | None = None
    error: Line | None = None
    directives: list[CommandOption] = []

    @property
    def total_gpus(self) -> int:
        return self.nodes * (self.gpus_per_node or 0)

    @property
    def mem_mib(self) -> int:
        """Return the memory on each node. Zero is all of it, or the site's default."""
        return parse_memory_mib(self.mem or "0") or 0

    @property
    def shape_in_words(self) -> str:
        gpu = f"{self.gpu_type} GPU" if self.gpu_type else "GPU"
        return f"{counted(self.nodes, 'node')} x {counted(self.gpus_per_node or 0, gpu)}"

    @property
    def gpu_directives(self) -> list[str]:
        """Return the directives that count the job's GPUs, which `gpus_per_node` then knows nothing of."""
        counts_gpus = re.compile(r"--gpus=|-G|--gpus-per-node=|--gres=(.*,)?gpu\b")
        return [word for word in self.directives if counts_gpus.match(word)]

    @property
    def own_dependency(self) -> str | None:
        """Return the dependency that sbatch would read from the directives, of which the last one counts."""
        extra = [word for word in self.directives if word.startswith("--dependency=")]
        return extra[-1].partition("=")[2] if extra else self.dependency

    def has_directive(self, *names: str) -> bool:
        return any(directive.partition("=")[0] in names for directive in self.directives)


class Runtime(Section):
    """The software that the job runs in."""

    modules: list[Line] = []
    conda: Line | None = None
    venv: Line | None = None
    path: list[Line] = []
    # These go on PATH before the modules are loaded, so a module's programs win over theirs.
    base_path: list[Line] = []
    image: Line | None = None
    container: Literal["pyxis", "apptainer"] | None = None
    mounts: list[Line] = []
    packages: list[Line] = []
    wheels: Line | None = None
    modelopt_source: Line | None = None
    cache: Line | None = None
    offline: bool = False
    env: dict[Variable, Text] = {}
    pass_env: list[Variable] = []
    setup: Text | None = None

    @property
    def names_environment(self) -> bool:
        return bool(self.conda or self.venv or self.image or self.path)

    @property
    def is_chosen(self) -> bool:
        return bool(self.modules) or self.names_environment

    @property
    def engine(self) -> Literal["pyxis", "apptainer"] | None:
        """Return what runs the image, if there is one."""
        if not self.image:
            return None
        return self.container or ("apptainer" if self.image.endswith(".sif") else "pyxis")

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        chosen = [name for name in ("image", "conda", "venv") if getattr(self, name)]
        if len(chosen) > 1:
            raise ValueError(f"has both {chosen[0]} and {chosen[1]}; keep one")
        return self


# A type checker cannot follow a Literal that is made from a table.
if TYPE_CHECKING:
    LauncherName = str
else:
    LauncherName = Literal[tuple(LAUNCHERS)]


class Launch(Section):
    """How the ranks are started."""

    launcher: LauncherName = DEFAULT_LAUNCHER.name
    launcher_flags: Annotated[list[CommandOption], BeforeValidator(join_option_values)] = []
    nproc_per_node: Count | None = None
    mpi: Line | None = None
    srun_flags: list[CommandOption] = []
    workdir: Line | None = None
    separate_stderr: bool = False
    nsys: bool = False
    nsys_flags: list[CommandOption] = []
    # The profile whose on_alert the job runs. The command itself may hold a secret, and stays there.
    alert_profile: Line | None = None
    agent: bool = True
    freeze: bool = True
    metric_patterns: list[Annotated[Line, AfterValidator(check_metric_pattern)]] = []


class Requeue(Section):
    """Warning the ranks before the time limit, and going back into the queue."""

    enabled: bool | None = None
    signal: Literal["USR1", "USR2", "TERM", "INT"] = "USR1"
    warn_seconds: Annotated[Seconds, Field(ge=10, le=65535)] | None = None
    max_retries: Annotated[int, Field(ge=0, le=10_000)] = 5
    on_hang: Literal["alert", "requeue"] = "alert"
    hang_seconds: Annotated[Seconds, Field(ge=80, le=86_400)] = 180


# The bundled workloads' keys are the payload's own options. A type checker cannot follow `create_model`.
if TYPE_CHECKING:

    class Quantize(QuantizeSettings, Section):
        # A plan leaves these to the payload's defaults.
        seed: int | None  # type: ignore[assignment]
        save_every: float | None  # type: ignore[assignment]
        inference_tp: int | None  # type: ignore[assignment]

    class CommTest(CommTestSettings, Section): ...

    class Serve(ServeSettings, Section): ...

    class Evaluate(EvaluateSettings, Section): ...

    class Jupyter(JupyterSettings, Section): ...

    class TensorBoard(TensorBoardSettings, Section): ...

else:
    Quantize = create_model("Quantize", __base__=Section, **payload_fields(QuantizeSettings))
    CommTest = create_model("CommTest", __base__=Section, **payload_fields(CommTestSettings))
    Serve = create_model("Serve", __base__=Section, **payload_fields(ServeSettings))
    Evaluate = create_model("Evaluate", __base__=Section, **payload_fields(EvaluateSettings))
    Jupyter = create_model("Jupyter", __base__=Section, **payload_fields(JupyterSettings))
    TensorBoard = create_model("TensorBoard", __base__=Section, **payload_fields(TensorBoardSettings))

Bundled = Quantize | CommTest | Serve | Evaluate | Jupyter | TensorBoard


# The keys of a plan that say what it runs. Each has a row in workloads/table.py.
WORKLOADS = (
    "quantize",
    "comm_test",
    "serve",
    "evaluate",
    "jupyter",
    "tensorboard",
    "shell",
    "command",
    "body",
)


class Plan(Section):
    """`body` is shell that does its own launching; it is put under the directives as it stands."""

    name: Line | None = None
    description: Text | None = None
    command: list[Text] = []
    body: Text | None = None
    # The jobs that have to succeed first.
    after: Annotated[list[Line], BeforeValidator(as_references)] = []
    # What the job writes for those that come after it. In the plan's other values, it is `{output}`.
    output_path: Line | None = None
    quantize: Quantize | None = None
    comm_test: CommTest | None = None
    serve: Serve | None = None
    evaluate: Evaluate | None = None
    jupyter: Jupyter | None = None
    tensorboard: TensorBoard | None = None
    # The allocation of a `clusterq shell`.
    shell: bool | None = None
    resources: Resources = Resources()
    runtime: Runtime = Runtime()
    launch: Launch = Launch()
    requeue: Requeue = Requeue()

    @property
    def workload(self) -> str:
        """Return the key that says what the job runs, such as `quantize`."""
        return next(key for key in WORKLOADS if getattr(self, key))

    @property
    def launcher(self) -> Launcher:
        return LAUNCHERS[self.launch.launcher]

    @property
    def bundled(self) -> Bundled | None:
        """Return the workload's settings, if it is one that clusterq ships."""
        return (
            self.quantize or self.comm_test or self.serve or self.evaluate or self.jupyter or self.tensorboard
        )

    @property
    def tasks_per_node(self) -> int:
        """Return the number of Slurm tasks. They are not ranks if the launcher starts those."""
        if self.launcher.starts_ranks:
            return 1
        return self.resources.ntasks_per_node or self.resources.gpus_per_node or 1

    @property
    def waits_for_jobs(self) -> bool:
        """Tell whether other jobs go first, which may make what is missing today."""
        return bool(self.after or self.resources.own_dependency)

    @property
    def cpus_per_node(self) -> int:
        tasks = (self.resources.ntasks_per_node or 1) if self.body else self.tasks_per_node
        return tasks * (self.resources.cpus_per_task or 1)

    @property
    def ranks_per_node(self) -> int:
        if not self.launcher.starts_ranks:
            return self.tasks_per_node
        if self.launcher.runs_program_once:
            return 1
        return self.launch.nproc_per_node or self.resources.gpus_per_node or 1

    @property
    def ranks_per_node_key(self) -> str:
        """Return the dotted key that sets `ranks_per_node` under this plan's launcher."""
        return "launch.nproc_per_node" if self.launcher.starts_ranks else "resources.ntasks_per_node"

    @property
    def world_size(self) -> int:
        return self.resources.nodes * self.ranks_per_node

    @model_validator(mode="after")
    def _one_workload(self) -> Self:
        chosen = [name for name in WORKLOADS if getattr(self, name)]
        if not chosen:
            raise ValueError(
                "has nothing to run; give --model, a command after --, a plan file or --template"
            )
        if len(chosen) > 1:
            raise ValueError(f"has both {chosen[0]} and {chosen[1]}; a job runs one of them")
        if self.bundled and self.resources.array:
            raise ValueError(
                "is an array, whose tasks would all write the same result; submit them one by one"
            )
        if self.command and (self.command == ["-m"] or not self.command[0]):
            raise ValueError("has a command without a program")
        return self

    @model_validator(mode="after")
    def _warning_comes_while_it_runs(self) -> Self:
        limit = parse_duration(self.resources.time or "")
        if limit and (self.requeue.warn_seconds or 0) >= limit:
            raise ValueError("would warn the job before it has started; lower requeue.warn_seconds")
        return self

    @model_validator(mode="after")
    def _a_hang_can_be_seen(self) -> Self:
        if self.requeue.on_hang == "requeue" and not self.launch.agent:
            raise ValueError("would requeue on a hang, but has no agent to notice one; use --agent")
        return self

    @model_validator(mode="after")
    def _counts_suit_the_launcher(self) -> Self:
        if self.body:
            return self
        launcher = self.launcher
        if launcher.starts_ranks and (self.resources.ntasks_per_node or 1) > 1:
            raise ValueError(
                f"has several tasks per node, but {launcher.name} is started once on each; "
                "use --launcher srun, or --nproc-per-node"
            )
        if launcher.runs_program_once and self.launch.nproc_per_node:
            raise ValueError(
                f"sets nproc_per_node, but {launcher.name} runs the program once; "
                "size it with --gpus-per-node and --cpus-per-task"
            )
        if not launcher.starts_ranks and self.launch.nproc_per_node:
            raise ValueError(
                f"sets nproc_per_node, which is torchrun's; with {launcher.name} use --ntasks-per-node"
            )
        return self
