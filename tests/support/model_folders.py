"""Reading a model as the job and the login node do, from no more than its name."""

from pathlib import Path

from clusterq.workloads.quantize.model_facts import read_facts
from clusterq_ptq.sources.locate import locate
from clusterq_ptq.spec.options import QuantizeSettings
from clusterq_ptq.spec.source.files import path_of
from clusterq_ptq.spec.source.parts import local_parts


def model_folder(model):
    return path_of(locate(QuantizeSettings(model=model)).parts.weights)


def read_folder(folder):
    return read_facts(local_parts(QuantizeSettings(model=str(folder)), Path.cwd()))
