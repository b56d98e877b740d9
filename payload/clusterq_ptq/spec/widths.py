"""Fits a recipe such as w4a16 to a model's widths: one group size, and another scheme where none will do."""

from collections.abc import Mapping
from dataclasses import dataclass

from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.layers import fused_group
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS, SCHEMES, UNQUANTIZED, Scheme
from clusterq_ptq.spec.target import Target

# For each layer that is to be quantized, its outputs and inputs. A stack of experts gives one expert's.
Shapes = Mapping[str, tuple[int, int]]

# For a layer that its recipe's groups do not fit: the nearest scheme that has a scale for each row.
_WITHOUT_GROUPS = {"w4a16": SCHEMES["w8a16"], "fp8_block": SCHEMES["fp8_dynamic"]}
# Tensor parallelism cuts these layers between their inputs, and no group may straddle a cut.
_ROW_PARALLEL = (
    *("o_proj", "out_proj", "dense", "wo", "c_proj"),
    *("down_proj", "w2", "fc2", "fc_out", "dense_4h_to_h", "output_linear"),
)
# Half of a 40 GB GPU, in weights of four bits. The other half is for the KV cache.
_WEIGHTS_FOR_A_GPU = 40 * 10**9
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Fit:
    scheme: Scheme
    # The layers that no group size fits, and those that engines fuse with them, each with what it gets instead.
    others: dict[str, Scheme]
    # What the engine asks of the first layer that does not fit.
    reason: str = ""

    @property
    def warning(self) -> str | None:
        if not self.others:
            return None
        instead = " or ".join(sorted({scheme.name for scheme in self.others.values()}))
        return f"{self.reason} Layers that are {instead} instead: {len(self.others)}."


def fit_widths(family: str, shapes: Shapes, parameters: int, target: Target) -> Fit:
    """Return the largest groups that fit the model, also when it is split over the GPUs that its size calls for."""
    schemes = [scheme for scheme in target.schemes if scheme.family == family]
    finest = schemes[-1]
    misfit_groups: dict[str, dict[str, tuple[int, int]]] = {}
    reason = ""
    for layer, (rows, columns) in shapes.items():
        if needed := target.why_shape_misfits(finest, layer, rows, columns):
            misfit_groups[fused_group(layer)] = {}
            reason = reason or (
                f"{layer} has {columns} inputs and {rows} outputs, and {family} needs {needed}."
            )

    fitting: dict[str, tuple[int, int]] = {}
    for layer, shape in shapes.items():
        if fused_group(layer) in misfit_groups:
            misfit_groups[fused_group(layer)][layer] = shape
        else:
            fitting[layer] = shape
    others: dict[str, Scheme] = {}
    for group in misfit_groups.values():
        others |= dict.fromkeys(group, _substitute(family, group, target))
    if others and not fitting and set(others.values()) == {UNQUANTIZED}:
        raise JobRefused(f"The recipe {family} fits no layer: {reason}", "Choose another recipe.")
    return Fit(_largest_groups(schemes, fitting, parameters), others, reason)


def _largest_groups(schemes: list[Scheme], shapes: Shapes, parameters: int) -> Scheme:
    gpus = 1
    while gpus < _GPUS_IN_A_NODE and parameters > gpus * _WEIGHTS_FOR_A_GPU:
        gpus *= 2
    while gpus:
        for scheme in schemes:
            if all(_fits_when_split(scheme, layer, shape[1], gpus) for layer, shape in shapes.items()):
                return scheme
        gpus //= 2
    return schemes[-1]


def _fits_when_split(scheme: Scheme, layer: str, columns: int, gpus: int) -> bool:
    parts = gpus if layer.rpartition(".")[2] in _ROW_PARALLEL else 1
    return columns % parts == 0 and scheme.fits(columns // parts)


def _substitute(family: str, group: Shapes, target: Target) -> Scheme:
    scheme = _WITHOUT_GROUPS.get(family, UNQUANTIZED)
    is_taken = all(target.takes(scheme, layer, *shape) for layer, shape in group.items())
    # ModelOpt's layout cannot declare such a mixture.
    return scheme if is_taken and target.layout == COMPRESSED_TENSORS else UNQUANTIZED
