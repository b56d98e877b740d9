"""What a pipeline asks of an algorithm."""

from abc import ABC, abstractmethod

from torch import nn

from clusterq_ptq.algorithms.inputs import Inputs
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.runtime.ranks import Ranks


class Algorithm(ABC):
    """Calibrates one part of a model: a decoder layer or, last of all, what lies outside the layers.

    Every rank makes an instance for each part. The pipeline calls `calibrate`, and then `finish`.
    Each batch belongs to exactly one rank, so statistics may be summed. A rank may have no batch at all.
    At the start the part's quantizers neither round nor measure. A job is saved between parts,
    so an algorithm that keeps its state in the instance resumes without doing anything for it.
    """

    def __init__(self, module: nn.Module, prefix: str, recipe: Recipe, ranks: Ranks) -> None:
        self.module = module
        self.prefix = prefix  # It starts the names of the part's tensors, as in "model.layers.3.".
        self.recipe = recipe
        self.ranks = ranks
        # `calibrate` lists here the experts that got a simpler method, under their group's full name.
        # A plain Linear that did is listed with no numbers.
        self.fallback_experts: dict[str, list[int]] = {}

    @classmethod  # noqa: B027
    def declare(cls, model: nn.Module, recipe: Recipe) -> None:
        """Mark in the empty model what the method will change of its formats, before the export describes them."""

    @classmethod
    def needs_samples(cls, module: nn.Module, recipe: Recipe) -> bool:
        """Return whether the samples must be run. If not, `finish` is the only step.

        This is asked of the whole model, which decides for all its layers, and then of the part outside them.
        """
        return True

    @classmethod
    def needs_original_stream(cls, recipe: Recipe) -> bool:
        """Return whether each feed of quantized outputs is to have the original model's beside it."""
        return False

    @abstractmethod
    def calibrate(self, inputs: Inputs) -> None:
        """Run the feeds, as often as needed, and act on what they show. This alone may use collectives.

        It must leave the part the same on every rank, since any of them may be the one to pack it.
        A feed of the original model's stream must be handed on, from a run with the original weights.
        One of quantized outputs may be; if it is not, the pipeline runs it once more after `finish`.
        """

    @abstractmethod
    def finish(self) -> None:
        """Give the part its final weights and scales, so that it rounds as its export will.

        It runs on the rank that packs the part, or on every rank if the method feeds quantized outputs on.
        """
