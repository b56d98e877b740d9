"""Scripts for the tests: the samples beside this file, and short ones made on the spot."""

from pathlib import Path

from clusterq.sbatch.importer.convert import import_source
from clusterq.sbatch.lint import lint
from clusterq.sbatch.script import Script
from clusterq.sbatch.source import parse_source

SAMPLES = Path(__file__).with_name("scripts")
HEADER = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --time=5\n"


def findings(text):
    return lint(Script(parse_source(text if isinstance(text, bytes) else text.encode())))


def alarms(text):
    """Errors and warnings, as (rule, severity, line)."""
    return [(found.rule, found.severity, found.line) for found in findings(text) if found.severity != "note"]


def imported(text):
    result = import_source(parse_source(text if isinstance(text, bytes) else text.encode()), "job.sh")
    return result.values, "\n".join(map(str, result.remarks))
