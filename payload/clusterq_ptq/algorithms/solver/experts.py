"""The ways in which models hold their experts, behind one interface.

An expert is a first projection, an activation that is the same for all experts, and a second projection.
So once the routed tokens are known, any batch of experts can be run without the model.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import nn

from clusterq_ptq.algorithms.inputs import StopForward
from clusterq_ptq.algorithms.solver.statistics import tensor_cores
from clusterq_ptq.algorithms.solver.weights import Projection, Weights


@dataclass
class Routing:
    """What one batch sends to the experts. The last three have an entry for each token at each of its experts."""

    inputs: torch.Tensor  # [tokens, width]
    tokens: torch.Tensor
    experts: torch.Tensor
    gates: torch.Tensor  # The expert's output is multiplied by this, and so is its error.


class Experts(ABC):
    # The module that is called with all of a batch's tokens, in their order, if the model has one.
    entry: nn.Module | None = None

    def __init__(self, name: str, first: Weights, second: Weights | None) -> None:
        self.name = name
        self.count = first.count
        self.first, self.second = first, second
        self.all_weights = [first, second] if second else [first]

    @abstractmethod
    def watch(self, report: Callable[[Routing], None]) -> contextlib.AbstractContextManager[object]:
        """Return a context in which a run reports its routing, and then stops."""

    @abstractmethod
    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        """Turn the first projection's [tokens, rows] into the second one's inputs."""

    def second_inputs(
        self, inputs: torch.Tensor, matrices: torch.Tensor, biases: torch.Tensor
    ) -> torch.Tensor:
        """Run [experts, tokens, width] inputs through the first of these [in, out] matrices, and the activation."""
        busy = len(inputs)
        with tensor_cores():
            outputs = torch.baddbmm(biases[:busy], inputs.float(), matrices[:busy])
        return torch.unflatten(self.activate(outputs.flatten(0, 1)), 0, inputs.shape[:2])


def is_stack(module: nn.Module) -> bool:
    return hasattr(module, "down_proj_input_quantizer")


class StackedExperts(Experts):
    """transformers' experts, whose weights are stacked in tensors of three dimensions."""

    def __init__(self, name: str, module: Any, is_given_choices: bool, signed_scales: bool) -> None:
        self._module = module
        self._is_gated = hasattr(module, "gate_up_proj")
        self.entry = module if is_given_choices else None
        first = self._weights("gate_up_proj" if self._is_gated else "up_proj", signed_scales)
        super().__init__(name, first, self._weights("down_proj", signed_scales))

    def _weights(self, name: str, signed_scales: bool) -> Weights:
        module = self._module
        stack, quantizers = getattr(module, name), getattr(module, f"{name}_weight_quantizers", None)
        if quantizers is None:
            # gpt-oss and Llama 4 hold [experts, in, out], with one quantizer that sees it transposed.
            stack, quantizers = stack.mT, [getattr(module, f"{name}_weight_quantizer")]
        inputs = getattr(module, f"{name}_input_quantizer")
        biases = getattr(module, f"{name}_bias", None)
        return Weights([Projection(stack, quantizers, inputs, biases, signed_scales)])

    def watch(self, report: Callable[[Routing], None]) -> contextlib.AbstractContextManager[object]:
        def on_call(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            inputs, *choices = (*args, *kwargs.values())
            inputs = inputs.reshape(-1, inputs.shape[-1])
            report(_chosen(inputs, *choices[:2]) if self.entry else self._masked(inputs))
            raise StopForward

        handle = self._module.register_forward_pre_hook(on_call, with_kwargs=True)
        return cast(contextlib.AbstractContextManager[object], handle)

    def _masked(self, inputs: torch.Tensor) -> Routing:
        """Llama 4 gives every token to every expert, already multiplied by its gate, which is mostly zero."""
        rows = inputs.any(1).nonzero().flatten()
        return _one_expert_each(inputs[rows], rows // (len(inputs) // self.count))

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        module = self._module
        if not self._is_gated:
            activated = module.act_fn(outputs)
        elif hasattr(module, "_apply_gate"):
            activated = module._apply_gate(outputs)
        else:
            gate, up = outputs.chunk(2, dim=-1)
            activated = module.act_fn(gate) * up
        return cast(torch.Tensor, activated)


class ListedExperts(Experts):
    """Experts that are each a module with Linears of its own, as in code that models bring along."""

    def __init__(
        self,
        name: str,
        owner: nn.Module,
        experts: nn.ModuleList,
        linear_names: tuple[list[str], str | None],
        signed_scales: bool,
    ) -> None:
        """`linear_names` are those within an expert: the ones that read its input, and the one that follows."""
        self._owner, self._experts = owner, experts
        self._first_names, self._second_name = linear_names

        def weights(names: list[str]) -> Weights:
            projections = []
            for linear_name in names:
                linears = [expert.get_submodule(linear_name) for expert in experts]
                projections.append(Projection.of_linears(linears, signed_scales))
            return Weights(projections)

        second = weights([self._second_name]) if self._second_name else None
        super().__init__(name, weights(self._first_names), second)

    @contextlib.contextmanager
    def watch(self, report: Callable[[Routing], None]) -> Iterator[None]:
        inputs: list[torch.Tensor] = []
        numbers: list[torch.Tensor] = []

        def on_expert(number: int, _: nn.Module, args: tuple[Any, ...]) -> None:
            inputs.append(args[0].reshape(-1, args[0].shape[-1]).clone())
            numbers.append(inputs[-1].new_full((len(inputs[-1]),), number, dtype=torch.long))

        def on_end(*_: object) -> None:
            if inputs:
                report(_one_expert_each(torch.cat(inputs), torch.cat(numbers)))
                inputs.clear()
                numbers.clear()
            raise StopForward

        with contextlib.ExitStack() as hooks:
            for number, expert in enumerate(self._experts):
                hooks.enter_context(expert.register_forward_pre_hook(partial(on_expert, number)))
            hooks.enter_context(self._owner.register_forward_hook(on_end))
            yield

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        """Run one expert with these as its first Linears' outputs, and catch what reaches its last."""
        assert self._second_name
        expert, caught = self._experts[0], []

        def catch(inputs: torch.Tensor) -> None:
            caught.append(inputs)
            raise StopForward

        parts = outputs.split([projection.rows for projection in self.first.projections], dim=-1)
        forwards: dict[str, Callable[..., Any]] = {self._second_name: catch}
        for name, part in zip(self._first_names, parts, strict=True):
            forwards[name] = lambda _, part=part: part
        with contextlib.ExitStack() as stack:
            for name, forward in forwards.items():
                stack.enter_context(patch.dict(vars(expert.get_submodule(name)), forward=forward))
            stack.enter_context(contextlib.suppress(StopForward))
            expert.forward(outputs.new_zeros(len(outputs), self.first.columns))
        return caught[0]


def _chosen(inputs: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor) -> Routing:
    tokens = torch.arange(len(inputs), device=inputs.device).repeat_interleave(experts.shape[-1])
    return Routing(inputs, tokens, experts.flatten().long(), gates.flatten().float())


def _one_expert_each(inputs: torch.Tensor, experts: torch.Tensor) -> Routing:
    tokens = torch.arange(len(inputs), device=inputs.device)
    return Routing(inputs, tokens, experts, torch.ones(len(inputs), device=inputs.device))
