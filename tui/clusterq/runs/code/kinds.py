"""What a file is to a job, as far as its name tells: code, settings, data, an output or a secret."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from clusterq.plan.secrets import CREDENTIAL_VARIABLES, hide_credentials, is_stand_in
from clusterq.runs.code.in_job.clusterq_frozen import index

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_CODE_SUFFIXES = frozenset(
    [*SHELL_SUFFIXES, *".py .pyi .pyx .pxd .c .cc .cpp .h .hpp .cu .cuh .r .jl .pl .rb .lua .js".split()]
)
_SETTINGS_SUFFIXES = frozenset(".yaml .yml .toml .ini .cfg .conf .gin .jsonnet .libsonnet .jinja .j2".split())
# Libraries read and write these in compiled code, where the job's hook sees nothing.
_BINARY_SUFFIXES = frozenset(
    """
    .pt .pth .ckpt .safetensors .bin .gguf .onnx .distcp .nemo .npy .npz .pkl .pickle .joblib .h5 .hdf5 .parquet
    .arrow .tfrecord .idx .db .sqlite .sqlite3 .mdb .tar .gz .tgz .zip .xz .zst .bz2 .sif .sqsh .so .o .a
    """.split()
)
_LOG_SUFFIXES = frozenset([".log", ".out", ".err", ".lock", ".pid"])

_SECRET = re.compile(
    r"(?i)\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx|keytab)|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?"
    r"|[._]netrc|\.(pgpass|pypirc|npmrc|git-credentials|s3cfg)|kaggle\.json|rclone\.conf"
    r"|\.?([\w-]+[-_])?(secrets?|credentials?|api[-_]?keys?|token|service[-_]account)(\.(json|ya?ml|toml|txt|ini))?"
)
# A quick look, which spares most files the exact one.
_CREDENTIAL_HINTS = (
    b"hf_",
    b"ghp_",
    b"gho_",
    b"_pat_",
    b"nvapi-",
    b"wandb_v1_",
    b"_TOKEN",
    b"_KEY",
    b"PASSWORD",
    b"_SECRET",
)
_ASSIGNED_CREDENTIAL = re.compile(
    rf"""\b(?:{"|".join(CREDENTIAL_VARIABLES)})["']? *[:=] *["']?([\w+/=.-]{{20,}})"""
)
_SECRET_FOLDER = re.compile(r"(^|/)(\.ssh|\.aws|\.gnupg|\.kube|\.docker|\.?secrets)/")
_SETTINGS_WORD = re.compile(r"(?i)conf|cfg|param|setting|recipe")
_OUTPUT_FOLDER = re.compile(
    r"(?i)(^|/)(out|outputs?|results?|runs|multirun|logs?|lightning_logs|wandb|mlruns|ckpts?|checkpoints?)"
    r"([-_][^/]*)?/"
)
# Where a quantization builds its export.
_WORKSPACE = re.compile(r"(^|/)\.[^/]+\.clusterq/")
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(r"[^/]*model[^/]*\.(safetensors|bin)")
_OUTPUT_WORD = re.compile(
    r"(?i)(?<![a-z])(o|out|output|outfile|save|dump|dest|export|write|results?|metrics|log|logfile|history|state"
    r"|progress|resume|ckpt|checkpoint|cache)(?![a-z])"
)


def suffix_of(path: str) -> str:
    suffix = path[path.rfind(".") :]
    return suffix.lower() if suffix.startswith(".") and "/" not in suffix else ""


def is_code(path: str) -> bool:
    return suffix_of(path) in _CODE_SUFFIXES


def is_settings(path: str) -> bool:
    suffix = suffix_of(path)
    return suffix in _SETTINGS_SUFFIXES or (suffix == ".json" and names_settings(path))


def names_settings(text: str) -> bool:
    return bool(_SETTINGS_WORD.search(text))


def is_binary_data(path: str) -> bool:
    return suffix_of(path) in _BINARY_SUFFIXES


def is_secret(path: str) -> bool:
    if _SECRET.fullmatch(path[path.rfind("/") + 1 :]) and not is_code(path):
        return True
    return bool(_SECRET_FOLDER.search(path)) and not path.endswith(".py")


def holds_credential(content: bytes) -> bool:
    if b"PRIVATE KEY-----" in content:
        return True
    if not any(hint in content for hint in _CREDENTIAL_HINTS):
        return False
    text = content.decode(errors="replace")
    is_assigned = any(not is_stand_in(value) for value in _ASSIGNED_CREDENTIAL.findall(text))
    return is_assigned or hide_credentials(text) != text


def output_folder_of(path: str) -> str:
    """Return the folder, such as `exp/outputs/`, that marks a file as the output of some run. It may be empty."""
    match = _OUTPUT_FOLDER.search(path)
    return path[: match.end()] if match else ""


def is_in_workspace(path: str) -> bool:
    return ".clusterq/" in path and bool(_WORKSPACE.search(path))


def model_folders(root: str, paths: Iterable[str]) -> tuple[str, ...]:
    """Return the subfolders that hold a Hugging Face model or an adapter, outermost first.

    They are looked up on disk, since git may ignore the weights.
    """
    folders = []
    for path in paths:
        folder, _, name = path.rpartition("/")
        if folder and name in _MODEL_CONFIGS:
            with suppress(OSError):
                if any(map(_WEIGHTS.fullmatch, os.listdir(f"{root}/{folder}"))):
                    folders.append(f"{folder}/")
    return tuple(sorted(folders))


def names_output(text: str) -> bool:
    """Tell whether an option, or a file's name, speaks of something that a job writes."""
    return bool(_OUTPUT_WORD.search(text))


def kind_of(path: str, *, is_tracked: bool, option: str | None, is_program: bool) -> str | None:
    """Return how the job's hook is to treat a copied file, or None if the job reads the live one.

    `option` is the option that names the file in the command. It is empty for a positional argument, and None
    if the command does not name the file.
    """
    if is_program or is_code(path):
        return index.CODE if is_tracked else index.UNTRACKED_CODE
    suffix = suffix_of(path)
    if suffix in _BINARY_SUFFIXES or suffix in _LOG_SUFFIXES:
        return None
    # --log-config names an input, which git tracks, and --save-config an output.
    if option and names_output(option) and not (names_settings(option) and is_tracked):
        return None
    if option and names_settings(option):
        return index.SETTINGS
    has_output_name = names_output(os.path.basename(path))
    if is_settings(path) and (is_tracked or option is not None or not has_output_name):
        return index.SETTINGS
    if has_output_name and not option:
        return None
    if option is not None:
        return index.INPUT if is_tracked else index.UNTRACKED_INPUT
    if output_folder_of(path):
        return None
    return index.DATA if is_tracked else index.UNTRACKED_DATA
