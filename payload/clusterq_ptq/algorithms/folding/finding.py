"""Finds the folds that leave a part's output as it is, by trying them.

Names and classes cannot tell: a norm may add 1 to its weight, a router or the residual stream may read it too,
and an activation may clamp. So shapes only suggest a fold. It is then tried on two tokens with powers of two as its
scales, which round nothing, and kept if every module still gives what it gave before.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.folding.folds import Fold, NormFold, RowFold
from clusterq_ptq.algorithms.folding.matrices import Matrix, find_matrices
from clusterq_ptq.algorithms.inputs import Feed

# A right fold changes nothing but the order of a GPU's sums, and float16's smallest values.
_TOLERANCE = 0.02
# What attention modules call the width of a value head.
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")


@dataclass
class _Trace:
    """What each module with weights was given and gave, in the order in which they ended."""

    inputs: dict[nn.Module, torch.Tensor] = field(default_factory=dict)
    outputs: dict[nn.Module, list[torch.Tensor]] = field(default_factory=dict)


def find_folds(part: nn.Module, probe: Feed, is_wanted: Callable[[Matrix], bool]) -> list[Fold]:
    """Return a fold for each input that a wanted matrix reads, where there is one. The part is left unchanged."""
    finder = _Finder(part, probe)
    folds = []
    for norm, readers in finder.readers_of_norms():
        if any(map(is_wanted, readers)):
            folds += finder.first_that_holds(NormFold(readers, norm, offset) for offset in (0, 1))
    served = {reader for fold in folds for reader in fold.readers}
    for matrix in finder.matrices:
        if is_wanted(matrix) and matrix not in served:
            folds += finder.first_that_holds(finder.row_folds(matrix))
    return folds


class _Finder:
    def __init__(self, part: nn.Module, probe: Feed) -> None:
        self._part = part
        self._probe = probe
        self._generator = torch.Generator().manual_seed(0)
        # The probe's own token may be padding, whose zeros would pass any trial.
        self._hidden = torch.randn(probe.hidden.shape, generator=self._generator).to(probe.hidden)
        self._weighted = [module for module in part.modules() if list(module.parameters(recurse=False))]
        self._original = self._run()
        self._order = {module: position for position, module in enumerate(self._original.outputs)}
        self.matrices = [matrix for matrix in find_matrices(part) if self._ran(matrix)]

    def readers_of_norms(self) -> Iterator[tuple[nn.Module, list[Matrix]]]:
        """Yield each module with a weight for each channel, and the matrices that are given its output."""
        for module, outputs in self._original.outputs.items():
            weight = getattr(module, "weight", None)
            if torch.is_tensor(weight) and outputs and weight.shape == outputs[0].shape[-1:]:
                yield module, [matrix for matrix in self.matrices if self._reads(matrix, outputs[0])]

    def row_folds(self, reader: Matrix) -> Iterator[Fold]:
        """Yield the folds that the shapes allow, into the weights that come before a reader in its block."""
        sources = []
        for matrix in self.matrices:
            is_sibling = matrix is not reader and matrix.parent is reader.parent
            comes_before = self._position(matrix) < self._position(reader)
            if is_sibling and comes_before and len(matrix.weights) == len(reader.weights):
                sources.append(matrix)
        for power in (1, 2):
            for source in sorted(sources, key=self._position, reverse=True):
                for rows in _source_rows(source.rows, reader.columns, _head_width(reader.parent)):
                    yield RowFold(reader, source, rows.to(self._hidden.device), power)

    def first_that_holds(self, folds: Iterator[Fold]) -> list[Fold]:
        for fold in folds:
            if self._holds(fold):
                return [fold]
        return []

    def _holds(self, fold: Fold) -> bool:
        # The source grows up to 16 times, which also shows a clamp. A square root of these is exact too.
        exponents = torch.randint(3, (int(fold.sources.max()) + 1,), generator=self._generator)
        scales = (4.0**-exponents).to(fold.sources.device)[fold.sources].expand(fold.count, -1)
        with _restoring(fold.tensors):
            fold.make_exact()
            before = self._run().outputs
            fold.apply(scales)
            after = self._run().outputs
        for module in fold.source_modules:
            before.pop(module, None)
        return _are_close(before, after)

    def _run(self) -> _Trace:
        trace = _Trace()

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            given = _float_tensors((*args, *kwargs.values()))
            if given and given[0].numel():
                trace.inputs[module] = given[0].clone()
                trace.outputs[module] = [tensor.clone() for tensor in _float_tensors(output)]

        with contextlib.ExitStack() as hooks:
            for module in self._weighted:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            trace.outputs[self._part] = _float_tensors(self._probe.run(hidden=self._hidden))
        return trace

    def _ran(self, matrix: Matrix) -> list[nn.Module]:
        """Return the matrix's modules that the probe reached. An expert stands for its siblings."""
        return [module for module in matrix.modules if module in self._original.inputs]

    def _position(self, matrix: Matrix) -> tuple[int, bool]:
        return self._order[self._ran(matrix)[0]], not matrix.reads_module_input

    def _reads(self, matrix: Matrix, output: torch.Tensor) -> bool:
        """Say whether the matrix is given this output, or some of its tokens, in whatever shape and type."""
        given = self._original.inputs[self._ran(matrix)[0]]
        if not matrix.reads_module_input or not matrix.columns == given.shape[-1] == output.shape[-1]:
            return False
        first_token = given.reshape(-1, matrix.columns)[0]
        return bool((output.to(given.dtype) == first_token).all(-1).any())


def _source_rows(rows: int, channels: int, head_width: int | None) -> Iterator[torch.Tensor]:
    """Yield, for each layout that these sizes allow, the row of the source that each channel comes from."""
    channel = torch.arange(channels)
    if rows == channels:
        yield channel
    if rows == 2 * channels:  # The gate and the up projection in one weight, in either order.
        yield channels + channel
        yield channel
    if not head_width or channels % head_width:
        return

    heads = channels // head_width
    head, place = channel // head_width, channel % head_width
    # The values alone, or after the queries and keys. Several query heads may share one.
    for value_rows in (rows, (rows - channels) // 2):
        value_heads, left_over = divmod(value_rows, head_width)
        if value_heads > 0 and not left_over and heads % value_heads == 0 and rows != channels:
            value_head = head // (heads // value_heads)
            yield rows - value_rows + value_head * head_width + place
    # Each head has a run of rows, which ends with its values: GPT-NeoX, Bloom and DeepSeek.
    if rows > channels and rows % heads == 0:
        yield (head + 1) * (rows // heads) - head_width + place


def _head_width(attention: nn.Module) -> int | None:
    return next((getattr(attention, name) for name in _HEAD_WIDTHS if hasattr(attention, name)), None)


def _float_tensors(value: object) -> list[torch.Tensor]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if torch.is_tensor(item) and item.is_floating_point()]


def _are_close(
    before: dict[nn.Module, list[torch.Tensor]], after: dict[nn.Module, list[torch.Tensor]]
) -> bool:
    verdicts = []
    for module, expected in before.items():
        got = after.get(module, [])
        if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
            return False  # The tokens went to other experts.
        for one, other in zip(expected, got, strict=True):
            verdicts.append(torch.dist(one.float(), other.float()) <= _TOLERANCE * one.float().norm())
    return bool(torch.stack(verdicts).all())


@contextlib.contextmanager
def _restoring(tensors: list[torch.Tensor]) -> Iterator[None]:
    copies = torch._foreach_mul(tensors, 1)  # It copies them all in one call.
    yield
    torch._foreach_copy_(tensors, list(copies))
