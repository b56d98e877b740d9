"""The login node's view of the payload: where its files are, and its command line."""

import importlib.util
from pathlib import Path

from clusterq.plan.model import Bundled, CommTest, Evaluate, Jupyter, Quantize, Serve, TensorBoard
from clusterq_ptq.spec.declaration import declared_options
from clusterq_ptq.spec.export_jobs import EvaluateSettings, ServeSettings
from clusterq_ptq.spec.options import CommTestSettings, QuantizeSettings
from clusterq_ptq.spec.servers import JupyterSettings, TensorBoardSettings

PACKAGE = "clusterq_ptq"
AGENT_PACKAGE = "clusterq_agent"
# For each of a plan's tables: the class that declares its options, and the module that runs it.
_PROGRAMS: dict[type, tuple[type, str]] = {
    Quantize: (QuantizeSettings, PACKAGE),
    CommTest: (CommTestSettings, f"{PACKAGE}.comm_test"),
    Serve: (ServeSettings, f"{PACKAGE}.use.serve"),
    Evaluate: (EvaluateSettings, f"{PACKAGE}.use.evaluate"),
    Jupyter: (JupyterSettings, f"{PACKAGE}.use.jupyter"),
    TensorBoard: (TensorBoardSettings, f"{PACKAGE}.use.tensorboard"),
}


def payload_folder(package: str = PACKAGE) -> Path:
    """Return the folder of one of the payload's packages, without importing it."""
    spec = importlib.util.find_spec(package)
    assert spec
    assert spec.origin
    return Path(spec.origin).parent


def payload_arguments(job: Bundled) -> list[str]:
    """Return what follows `python` on the job's command line."""
    _, module = _PROGRAMS[type(job)]
    return ["-m", module, *payload_flags(job)]


def settings_of(job: Bundled) -> type:
    """Return the class that declares this workload's options."""
    settings, _ = _PROGRAMS[type(job)]
    return settings


def payload_flags(job: Bundled) -> list[str]:
    """Return the job's flags. Each is written `--flag=value`, so that a value may start with a dash."""
    flags = []
    for name, declared in declared_options(settings_of(job)).items():
        if declared.kind is not bool:
            flags += [f"{declared.flag}={value}" for value in declared.values_in(job)]
        elif getattr(job, name) != declared.default:
            flags.append(declared.flag)
    return flags
