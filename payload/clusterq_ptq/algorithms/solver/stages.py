"""Learns from one run of a few tokens which weights read the same input, and in what order they come.

A stage is a group of Linears with one input, or a set of experts. Stages are fitted in turn, so that each sees
the rounded outputs of those before it. Nothing here depends on what a model calls its Linears.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.inputs import Feed
from clusterq_ptq.algorithms.solver.experts import Experts, ListedExperts, StackedExperts, is_stack
from clusterq_ptq.algorithms.solver.weights import Projection, Weights
from clusterq_ptq.modelopt_private.formats import first_stage


@dataclass(eq=False)
class Linears:
    name: str
    modules: list[nn.Module]
    projections: list[Projection]

    @property
    def entry(self) -> nn.Module:
        """Return the Linear that is called first."""
        return self.modules[0]

    @property
    def all_weights(self) -> list[Weights]:
        return [Weights(self.projections)]


Stage = Linears | Experts


@dataclass
class Trace:
    stages: list[Stage] = field(default_factory=list)
    # For the modules whose output can stand in for them, after how many stages that output is final.
    final_after: dict[nn.Module, int] = field(default_factory=dict)
    # The sets of experts that are built in some other way, with their counts. They are rounded plainly.
    unknown_experts: dict[str, int] = field(default_factory=dict)

    def plainly_rounded(self, prefix: str) -> dict[str, list[int]]:
        """Return the unknown experts as `Algorithm.fallback_experts` lists them."""
        return {prefix + name: list(range(count)) for name, count in self.unknown_experts.items()}


def has_weights_to_fit(part: nn.Module) -> bool:
    module: Any
    for module in part.modules():
        if _is_linear(module) and module.weight_quantizer.is_enabled:
            return True
        if is_stack(module):
            quantizers = module.iter_weight_quantizers_for_calibration()
            if any(quantizer.is_enabled for quantizer in quantizers):
                return True
    return False


def trace_stages(part: nn.Module, probe: Feed, signed_scales: bool = False) -> Trace:
    """Run the probe through a part whose quantizers neither round nor measure."""
    tracer = _Tracer(signed_scales)
    with contextlib.ExitStack() as hooks:
        tracer.watch(part, "", hooks)
        probe.run()
    for module, calls in tracer.calls.items():
        if calls > 1 or module is part:
            tracer.trace.final_after.pop(module, None)
    return tracer.trace


class _Tracer:
    def __init__(self, signed_scales: bool) -> None:
        self.trace = Trace()
        self.calls: Counter[nn.Module] = Counter()
        self._signed_scales = signed_scales
        self._seen: set[nn.Module] = set()
        # The inputs are held, so that no other tensor can take their ids.
        self._by_input: dict[tuple[object, ...], tuple[torch.Tensor, Linears]] = {}

    def watch(self, module: nn.Module, name: str, hooks: contextlib.ExitStack) -> None:
        if not has_weights_to_fit(module):
            return
        hooks.enter_context(module.register_forward_hook(self._on_return, with_kwargs=True))
        if _is_linear(module):
            hooks.enter_context(module.register_forward_pre_hook(partial(self._on_linear, name)))
            return
        if is_stack(module):
            hook = partial(self._on_stack, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            return
        for child_name, child in module.named_children():
            full_name = f"{name}.{child_name}".lstrip(".")
            if isinstance(child, nn.ModuleList) and child_name.endswith("experts"):
                hook = partial(self._on_listed_expert, full_name, module, child)
                for expert in child:
                    hooks.enter_context(expert.register_forward_pre_hook(hook))
            else:
                self.watch(child, full_name, hooks)

    def _is_new(self, module: nn.Module) -> bool:
        is_new = module not in self._seen
        self._seen.add(module)
        return is_new

    def _on_linear(self, name: str, linear: nn.Module, args: tuple[Any, ...]) -> None:
        if not args or not self._is_new(linear):
            return
        projection = Projection.of_linears([linear], self._signed_scales)
        if not projection.grid:
            return
        inputs = args[0]
        key = id(inputs), inputs._version, projection.grid, _input_format(projection.input_quantizer)
        if key not in self._by_input:
            self._by_input[key] = inputs, Linears(name, [], [])
            self.trace.stages.append(self._by_input[key][1])
        _, stage = self._by_input[key]
        stage.modules.append(linear)
        stage.projections.append(projection)

    def _on_stack(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_new(module):
            is_given_choices = len(args) + len(kwargs) > 1
            self._add_experts(StackedExperts(name, module, is_given_choices, self._signed_scales))

    def _on_listed_expert(
        self, name: str, owner: nn.Module, experts: nn.ModuleList, expert: nn.Module, args: tuple[Any, ...]
    ) -> None:
        if not self._is_new(experts):
            return
        linear_names = _linears_of_expert(expert, args)
        if linear_names and len({_shapes(each) for each in experts}) == 1:
            self._add_experts(ListedExperts(name, owner, experts, linear_names, self._signed_scales))
        elif has_weights_to_fit(experts):
            self.trace.unknown_experts[name] = len(experts)

    def _add_experts(self, experts: Experts) -> None:
        if any(weights.grid for weights in experts.all_weights):
            self.trace.stages.append(experts)

    def _on_return(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        self.calls[module] += 1
        first, *others = output if isinstance(output, tuple) else (output,)
        is_one_tensor = torch.is_tensor(first) and all(other is None for other in others)
        # A module that is given a cache or a dict may write into it, and so has to run.
        if is_one_tensor and _is_plain((*args, *kwargs.values())):
            self.trace.final_after[module] = len(self.trace.stages)


def _is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) and hasattr(module, "weight_quantizer")


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, torch.Tensor | int | float | str)


def _input_format(quantizer: Any) -> str | None:
    quantizer = first_stage(quantizer)
    return repr((quantizer.num_bits, quantizer.axis, quantizer.block_sizes)) if quantizer.is_enabled else None


def _shapes(expert: nn.Module) -> tuple[tuple[str, torch.Size], ...]:
    return tuple((name, parameter.shape) for name, parameter in expert.named_parameters())


def _linears_of_expert(expert: nn.Module, args: tuple[Any, ...]) -> tuple[list[str], str | None] | None:
    """Return the Linears that read an expert's input and the one after them, or None if there is more to it."""
    if len(args) != 1:
        return None
    if _is_linear(expert):
        return [""], None
    first: list[str] = []
    later: list[str] = []

    def on_linear(name: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        (first if inputs[0] is args[0] else later).append(name)

    with contextlib.ExitStack() as hooks:
        for name, child in expert.named_modules():
            if _is_linear(child):
                hooks.enter_context(child.register_forward_pre_hook(partial(on_linear, name)))
        expert.forward(*args)
    owners = {name.rpartition(".")[0] for name, _ in expert.named_parameters()}
    if not first or len(later) != 1 or owners != {*first, *later}:
        return None
    return first, later[0]
