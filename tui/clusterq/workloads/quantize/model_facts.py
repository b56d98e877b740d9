"""What a model's config and its weight files' headers say. No weights are read."""

from dataclasses import dataclass
from typing import Any

from clusterq_ptq.spec import errors
from clusterq_ptq.spec.data.choice import has_chat_tokenizer
from clusterq_ptq.spec.source.checks import Quantized, check_source
from clusterq_ptq.spec.source.files import LocalFolder, MissingFiles
from clusterq_ptq.spec.source.files import Tensor as Tensor
from clusterq_ptq.spec.source.parts import SourceParts
from clusterq_ptq.spec.source.remote_code import missing_code
from clusterq_ptq.spec.source.weights import read_weights


@dataclass(frozen=True)
class ModelFacts:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    download_bytes: int = 0  # Of the weights that are not on this machine yet.
    # The payload's refusals that leave the rest of the facts standing.
    quantized: errors.JobRefused | None = None
    missing_code: errors.JobRefused | None = None
    is_chat_model: bool = False
    stored_bytes: int = 0  # Of the weights as the source has them, which may be quantized.

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def setting(self, *names: str) -> int:
        """Return the first of these numbers that the config has, or 0. Families name them differently."""
        for table in (self.config, self.config.get("text_config")):
            for name in names:
                if isinstance(table, dict) and isinstance(table.get(name), int):
                    return int(table[name])
        return 0


def read_facts(parts: SourceParts) -> ModelFacts:
    """Run the payload's checks, which raise the payload's errors. The facts are those of the plain model."""
    quantized = None
    try:
        contents = check_source(parts)
        config, tensors, stored_bytes = contents.config, contents.tensors, contents.stored_bytes
    except Quantized as refusal:
        try:
            tensors, quantized = read_weights(parts.weights).tensors, refusal
        except MissingFiles:
            raise refusal from None
        config, stored_bytes = parts.described.config, 0
    return ModelFacts(
        config,
        tensors,
        download_bytes=0 if isinstance(parts.weights, LocalFolder) else stored_bytes,
        stored_bytes=stored_bytes,
        quantized=quantized,
        missing_code=missing_code(parts.described, parts.tokenizer),
        is_chat_model=has_chat_tokenizer(parts.tokenizer),
    )
