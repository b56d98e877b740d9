"""How much of a finished export's KL each decoder layer causes, for the report of a named recipe.

A layer from the files is given the source's inputs, and the change in its output is priced by the source's
gradients. Whole layers are compared, since a method may move scales from one of their weights to another.
"""

import math
from dataclasses import replace

import torch

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.search.backward import BackwardWalk, NoGradients, run_layer, some_of, squared_products
from clusterq_ptq.search.summary import digits
from clusterq_ptq.sources.layer_calls import LayerCalls, NotSequential
from clusterq_ptq.sources.walk import open_layers, put_outside
from clusterq_ptq.spec.chunks import ATTRIBUTION_WALK
from clusterq_ptq.spec.report import SensitivityReport
from clusterq_ptq.spec.schemes import UNQUANTIZED
from clusterq_ptq.validation.arithmetic import Arithmetic
from clusterq_ptq.validation.read_back import ReadBack
from clusterq_ptq.validation.reader import ExportReader


def attribute(job: QuantizationJob, reader: ExportReader) -> list[SensitivityReport]:
    """Return an entry for each layer, or none for a model that cannot be walked. This is a collective."""
    read_back = ReadBack(replace(job, options=replace(job.options, verify=False)), reader)
    skeleton = read_back.skeleton
    try:
        if skeleton.layers:
            put_outside(skeleton, job.ranks)
        calls = LayerCalls(skeleton, job.ranks)
        with job.events.phase("attribute", 2 * len(skeleton.layers)):
            costs = _measure(job, read_back, calls)
    except (NotSequential, NoGradients) as obstacle:
        job.events.say(f"the report has no sensitivity: {obstacle}")
        return []
    if not all(map(math.isfinite, costs.values())):
        return []

    reports = []
    for index, prefix in enumerate(skeleton.prefixes):
        keys = read_back.exported.keys(index)
        formats = {read_back.export.quant_algo(key) for key in keys if key.endswith(("weight", "proj"))}
        reports.append(
            SensitivityReport(
                name=prefix.rstrip("."),
                format="+".join(sorted(name.lower() for name in formats if name)) or UNQUANTIZED.name,
                kl=digits(costs[prefix]),
                size_bytes=sum(tensor.nbytes for tensor in read_back.export.files.read(keys).values()),
            )
        )
    return reports


def _measure(job: QuantizationJob, read_back: ReadBack, calls: LayerCalls) -> dict[str, float]:
    skeleton = read_back.skeleton
    # One plain product an expert, which the rounding of inputs can see.
    skeleton.model.set_experts_implementation("eager")
    as_served = Arithmetic(skeleton, read_back.exported.roundings())
    walk = BackwardWalk(job, skeleton, calls, some_of(job.samples.held_out, ATTRIBUTION_WALK))
    last_first = range(len(skeleton.layers))[::-1]
    with open_layers(skeleton, job.ranks, last_first, read_back.export_reader()) as exported:
        for index in walk.layers():
            traces = walk.backpropagate(index)
            skeleton.empty(index)
            skeleton.put(exported.fetch(index))
            total = torch.zeros((), device=skeleton.device)
            with as_served.running(index):
                for trace in traces:
                    output = run_layer(skeleton, index, trace.batch, trace.batch.hidden)
                    total += squared_products(trace.gradient, output.float() - trace.output.float())
            exported.release(index)
            walk.add_costs({skeleton.prefixes[index]: total})
    return walk.costs
