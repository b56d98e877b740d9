"""Each key of a plan that has a flag, with its help. The command line and the form both read this."""

from typing import NamedTuple

from clusterq.plan.launchers import DEFAULT_LAUNCHER, LAUNCHERS
from clusterq_ptq.spec.declaration import DeclaredOption, declared_options
from clusterq_ptq.spec.options import QuantizeSettings


class Flag(NamedTuple):
    key: str
    spellings: str
    # Empty for a switch, and ending in ... for a flag that repeats.
    metavar: str
    help: str


def _quantize_flag(declared: DeclaredOption) -> Flag:
    spellings = declared.flag
    if declared.default is True:
        # Both ways, since a profile may have switched it off.
        spellings = f"--{declared.flag.removeprefix('--no-')}/{declared.flag}"
    metavar = f"{declared.metavar}..." if declared.repeats else declared.metavar
    return Flag(f"quantize.{declared.name}", spellings, metavar, declared.help)


PANELS = {
    "Resources, named as in sbatch": (
        Flag("name", "--job-name -J", "NAME", "The job's name."),
        Flag("resources.gpus", "--gpus -G", "[TYPE:]N", "GPUs in all, in the shape that starts soonest."),
        Flag("resources.nodes", "--nodes -N", "N", "Nodes. Default: 1, or all of --nodelist."),
        Flag("resources.gpus_per_node", "--gpus-per-node", "[TYPE:]N", "GPUs on each node. Default: 1."),
        Flag("resources.gpu_type", "--gpu-type", "TYPE", "A type that `clusterq gpus` lists."),
        Flag("resources.partition", "--partition -p", "NAME", "The partition."),
        Flag("resources.account", "--account -A", "NAME", "The account to charge."),
        Flag("resources.qos", "--qos -q", "NAME", "The quality of service."),
        Flag(
            "resources.time",
            "--time -t",
            "TIME",
            "The time limit, as in 2h or 1:30:00. Default: 4h, or the partition's limit.",
        ),
        Flag(
            "resources.cpus_per_task", "--cpus-per-task -c", "N", "For each task. Default: the GPUs' share."
        ),
        Flag("resources.mem", "--mem", "SIZE", "Memory on each node. Default: the GPUs' share."),
        Flag(
            "resources.ntasks_per_node",
            "--ntasks-per-node",
            "N",
            "With --launcher srun. Default: one for each GPU.",
        ),
        Flag("resources.constraint", "--constraint -C", "FEATURES", "Features that the nodes must have."),
        Flag("resources.exclusive", "--exclusive/--no-exclusive", "", "Whole nodes, with all their memory."),
        Flag("resources.exclude", "--exclude -x", "NODES", "Nodes to stay away from."),
        Flag("resources.nodelist", "--nodelist -w", "NODES", "Nodes to run on."),
        Flag("resources.reservation", "--reservation", "NAME", "A reservation to run in."),
        Flag("resources.dependency", "--dependency -d", "RULE", "Wait for other jobs, as in afterok:123."),
        Flag("resources.array", "--array -a", "INDEXES", "Run as a job array."),
        Flag("resources.mail_user", "--mail-user", "ADDRESS", "Where Slurm sends mail."),
        Flag("resources.mail_type", "--mail-type", "EVENTS", "When it does. Default: END,FAIL."),
        Flag("resources.output", "--output -o", "PATTERN", "The log. Default: in the run directory."),
        Flag("resources.error", "--error -e", "PATTERN", "A file for stderr."),
        Flag("launch.workdir", "--chdir -D", "FOLDER", "Where the job runs. Default: here."),
        Flag(
            "requeue.enabled",
            "--requeue/--no-requeue",
            "",
            "Warn the ranks before the time limit, then requeue.",
        ),
        Flag(
            "resources.directives",
            "--directive",
            "OPTION...",
            "Any other sbatch option: --directive=--nice=10.",
        ),
    ),
    "Chains": (
        Flag("after", "--after", "JOB...", "Start once that job, or sweep, has succeeded."),
        Flag(
            "output_path", "--output-path", "PATH", "What the job writes for later ones. It fills {output}."
        ),
    ),
    "Launch": (
        Flag(
            "launch.launcher",
            "--launcher",
            "NAME",
            f"What starts the ranks: {', '.join(LAUNCHERS)}. Default: {DEFAULT_LAUNCHER.name}.",
        ),
        Flag(
            "launch.launcher_flags",
            "--launcher-flag",
            "OPTION...",
            "An option of the launcher's own, such as accelerate's --config_file=fsdp.yaml.",
        ),
        Flag(
            "launch.nproc_per_node",
            "--nproc-per-node",
            "N",
            "With torchrun, accelerate or deepspeed. Default: one rank for each GPU.",
        ),
        Flag("launch.mpi", "--mpi", "TYPE", "srun's MPI plugin, such as pmix."),
        Flag("launch.srun_flags", "--srun-flag", "OPTION...", "Any other srun option."),
        Flag("launch.separate_stderr", "--separate-stderr", "", "Keep stderr in a file of its own."),
        Flag("launch.nsys", "--nsys/--no-nsys", "", "Profile each rank with Nsight Systems."),
        Flag(
            "launch.agent", "--agent/--no-agent", "", "Sample each node, for `top` and alerts. Default: on."
        ),
        Flag(
            "launch.freeze", "--freeze/--no-freeze", "", "Run the code as it is at the submit. Default: on."
        ),
        Flag(
            "launch.metric_patterns",
            "--metric-pattern",
            "REGEX...",
            "Each named group is a metric of the log.",
        ),
        Flag("requeue.max_retries", "--max-retries", "N", "The most requeues. Default: 5."),
        Flag("requeue.on_hang", "--on-hang", "alert|requeue", "What a job that hangs does. Default: alert."),
    ),
    "Runtime": (
        Flag(
            "runtime.venv",
            "--venv",
            "FOLDER",
            "A virtual environment. Default for a command: the active one.",
        ),
        Flag("runtime.conda", "--conda", "NAME", "A conda environment, by name or path."),
        Flag("runtime.modules", "--module", "NAME...", "A module to load."),
        Flag("runtime.image", "--image", "IMAGE", "A registry image, or a .sqsh or .sif file."),
        Flag(
            "runtime.container",
            "--container-engine",
            "pyxis|apptainer",
            "Default: apptainer for .sif, else pyxis.",
        ),
        Flag("runtime.mounts", "--mount", "SRC[:DST[:ro]]...", "A mount beyond the plan's own paths."),
        Flag(
            "runtime.env", "--env", "NAME[=VALUE]...", "A variable. HF_TOKEN and its like are never stored."
        ),
        Flag(
            "runtime.packages", "--package", "REQUIREMENT...", "A Python package to install if it is missing."
        ),
        Flag("runtime.wheels", "--wheels", "FOLDER", "Install from here, without a network."),
        Flag("runtime.modelopt_source", "--modelopt-source", "FOLDER", "Use this checkout of ModelOpt."),
        Flag("runtime.cache", "--cache", "FOLDER", "The Hugging Face cache."),
        Flag("runtime.offline", "--offline/--online", "", "The nodes cannot reach the hub."),
        Flag("runtime.setup", "--setup", "SHELL", "Shell to run before the launch."),
    ),
    "Quantization": tuple(map(_quantize_flag, declared_options(QuantizeSettings).values())),
}
