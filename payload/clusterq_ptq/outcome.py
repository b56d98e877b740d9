"""Makes one export in the workspace and judges it. A search does that several times."""

import gc
from dataclasses import dataclass, replace

from clusterq_ptq.exporters.base import Exporter, new_exporter
from clusterq_ptq.job import Calibration, QuantizationJob
from clusterq_ptq.pipelines.choice import quantize
from clusterq_ptq.quantizers.fast_packing import fast_packing
from clusterq_ptq.quantizers.plain_kernels import plain_kernels
from clusterq_ptq.spec.sizes import format_size, parse_size
from clusterq_ptq.validation.verdict import Validation, validate


@dataclass(frozen=True)
class Outcome:
    job: QuantizationJob
    exporter: Exporter
    calibration: Calibration
    validation: Validation
    size: int  # Of the weights' files, in bytes.


def make_export(job: QuantizationJob, earlier: Outcome | None = None) -> Outcome:
    """Quantize by the job's recipe and validate the files. This is a collective."""
    exporter = new_exporter(job)
    with fast_packing(), plain_kernels():
        calibration = quantize(job, exporter)
    job.ranks.on_rank_zero(exporter.add_side_files)
    gc.collect()  # The quantized model holds itself in cycles, and validation needs its memory.
    validation = validate(job, exporter, earlier.validation if earlier else None)
    gc.collect()  # So does the validated one, before whatever comes next.

    files = exporter.folder.glob("*.safetensors")
    size = job.ranks.on_rank_zero(lambda: sum(path.stat().st_size for path in files))
    max_size = job.options.max_size
    if max_size and size > parse_size(max_size) and not validation.rejection:
        rejection = f"The export's weights take {format_size(size)}, which is above --max-size {max_size}."
        validation = replace(validation, rejection=rejection)
    return Outcome(job, exporter, calibration, validation, size)
