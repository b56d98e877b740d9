"""What validation needs of an export format. Every exporter provides it."""

from abc import ABC, abstractmethod
from typing import Any

from clusterq_ptq.validation.export import Export
from clusterq_ptq.validation.findings import Findings


class ExportReader(ABC):
    """A format has `open_export` or, if its row has `why_not_decoded`, `check_structure`."""

    @abstractmethod
    def declared_quantization(self) -> dict[str, Any]:
        """Return the formats that the files declare, under ModelOpt's keys, such as `quant_algo`.

        The result is empty if nothing is quantized.
        """

    def open_export(self) -> Export:
        """Open the files for decoding. A subclass of Export reads a layout other than ModelOpt's."""
        raise NotImplementedError

    def check_structure(self) -> Findings:
        """Check all that can be checked without decoding a weight."""
        raise NotImplementedError
