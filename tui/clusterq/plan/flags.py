"""Each key of a plan that has a flag, with its help. The command line and the form both read this."""

from typing import NamedTuple


class Flag(NamedTuple):
    key: str
    spellings: str
    # Empty for a switch, and ending in ... for a flag that repeats.
    metavar: str
    help: str


PANELS = {
    "Resources, named as in sbatch": (
        Flag("name", "--job-name -J", "NAME", "The job's name."),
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
            "The time limit. Default: 4 hours, or the partition's limit.",
        ),
        Flag("resources.cpus_per_task", "--cpus-per-task -c", "N", "Default: the GPUs' share of the node."),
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
    "Launch": (
        Flag("launch.launcher", "--launcher", "torchrun|srun", "What starts the ranks. Default: torchrun."),
        Flag(
            "launch.nproc_per_node", "--nproc-per-node", "N", "With torchrun. Default: one rank for each GPU."
        ),
        Flag("launch.mpi", "--mpi", "TYPE", "srun's MPI plugin, such as pmix."),
        Flag("launch.srun_flags", "--srun-flag", "OPTION...", "Any other srun option."),
        Flag("launch.separate_stderr", "--separate-stderr", "", "Keep stderr in a file of its own."),
        Flag("launch.nsys", "--nsys/--no-nsys", "", "Profile each rank with Nsight Systems."),
        Flag("requeue.max_retries", "--max-retries", "N", "The most requeues. Default: 5."),
    ),
    "Runtime": (
        Flag(
            "runtime.venv", "--venv", "FOLDER", "A virtual environment. Default: the one that runs clusterq."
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
        Flag("runtime.env", "--env", "NAME[=VALUE]...", "A variable. Tokens are passed on, never written."),
        Flag(
            "runtime.packages", "--package", "REQUIREMENT...", "A Python package to install if it is missing."
        ),
        Flag("runtime.wheels", "--wheels", "FOLDER", "Install from here, without a network."),
        Flag("runtime.modelopt_source", "--modelopt-source", "FOLDER", "Use this checkout of ModelOpt."),
        Flag("runtime.cache", "--cache", "FOLDER", "The Hugging Face cache."),
        Flag("runtime.offline", "--offline/--online", "", "The nodes cannot reach the hub."),
        Flag("runtime.setup", "--setup", "SHELL", "Shell to run before the launch."),
    ),
    "Quantization": (
        Flag("quantize.model", "--model", "MODEL", "A hub id or a folder."),
        Flag(
            "quantize.recipe",
            "--recipe",
            "RECIPE",
            "From `clusterq recipes`, or a YAML file. Default: NVFP4.",
        ),
        Flag(
            "quantize.dataset", "--dataset", "DATA", "A file, a hub id, or builtin. Default: cnn_dailymail."
        ),
        Flag("quantize.dataset_config", "--dataset-config", "NAME", "The data set's configuration."),
        Flag("quantize.dataset_split", "--dataset-split", "NAME", "The data set's split."),
        Flag("quantize.text_column", "--text-column", "NAME", "The column with the text."),
        Flag("quantize.calib_size", "--calib-size", "N", "Calibration samples. Default: 512."),
        Flag("quantize.seq_len", "--seq-len", "N", "The most tokens in a sample. Default: 512."),
        Flag("quantize.batch_size", "--batch-size", "N", "Samples in a batch. Default: 4."),
        Flag("quantize.seed", "--seed", "N", "Which samples are drawn. Default: 0."),
        Flag("quantize.export_dir", "--export-dir", "FOLDER", "Default: ./MODEL-FORMAT."),
        Flag("quantize.overwrite", "--overwrite", "", "Replace what the export folder holds."),
        Flag("quantize.device", "--device", "cuda|cpu", "Default: cuda."),
        Flag("quantize.trust_remote_code", "--trust-remote-code", "", "Allow the model's own Python code."),
        Flag("quantize.eval", "--eval/--no-eval", "", "Measure perplexity before and after. Default: on."),
        Flag(
            "quantize.verify", "--verify/--no-verify", "", "Read the export back and check it. Default: on."
        ),
        Flag(
            "quantize.save_every", "--save-every", "SECONDS", "How often to save for a resume. Default: 300."
        ),
        Flag("quantize.kv_cache", "--kv-cache", "FORMAT", "The KV cache's format. Default: the recipe's."),
        Flag("quantize.skip_layers", "--skip-layers", "PATTERN...", "Layers to leave unquantized."),
        Flag("quantize.max_perplexity_increase", "--max-perplexity-increase", "PERCENT", "Fail above this."),
        Flag("quantize.export_format", "--export-format", "hf|trtllm", "Default: hf."),
        Flag("quantize.decoder_type", "--decoder-type", "TYPE", "For the TensorRT-LLM export."),
        Flag("quantize.inference_tp", "--inference-tp", "N", "Its tensor parallelism."),
    ),
}
