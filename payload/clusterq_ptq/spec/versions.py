"""The releases of Python, torch and the other packages that the payload can run on.

The installer imports this in old images too, so it keeps to what Python 3.8 can read.
"""

from __future__ import annotations

import re

# Both are ModelOpt's own requirements.
MINIMUM_PYTHON = "3.11"
MINIMUM_TORCH = "2.10"
# NVIDIA's images 25.12 and 26.01 hold torch 2.10.0a0, which comes before 2.10.
OLDEST_NGC_RELEASE = "26.02"
IMAGE_ADVICE = f"Choose a newer image, such as nvcr.io#nvidia/pytorch:{OLDEST_NGC_RELEASE}-py3."
# The payload uses names that ModelOpt does not publish. modelopt_private says how to widen this.
MODELOPT_RELEASES = ">=0.49,<0.50"
MODELOPT_REQUIREMENT = f"nvidia-modelopt{MODELOPT_RELEASES}"
# The `ptq` extra without torch, which is never installed for the user. A test holds the two together.
REQUIREMENTS = (
    "accelerate>=1.0",
    "compressed-tensors>=0.17",
    "datasets>=3.2",
    MODELOPT_REQUIREMENT,
    "transformers>=5.0,<5.24",
)
MODULES = ("torch", "modelopt", "transformers", "accelerate", "datasets")

_VERSION = re.compile(r"(?P<release>\d+(\.\d+)*)(?P<preview>\.?(a|b|rc|dev))?")


def is_older(version: str, minimum: str) -> bool:
    """Order the two as pip does: 2.10.0a0 is older than 2.10, and 2.11.0a0 is not."""
    return _sort_key(version) < _sort_key(minimum)


def _sort_key(version: str) -> tuple[list[int], bool]:
    match = _VERSION.match(version)
    if not match:
        return [], False
    numbers = [int(part) for part in match["release"].split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return numbers, not match["preview"]


def why_torch_is_unfit(version: str | None, minimum: str = MINIMUM_TORCH) -> str | None:
    """Return the end of a sentence that starts with an environment's name, or None if its torch will do."""
    if version is None:
        return f"has no torch, and the payload needs {minimum} or newer"
    if not is_older(version, minimum):
        return None
    is_preview = _sort_key(version)[0] == _sort_key(minimum)[0]
    remark = f", a build from before the release of {minimum}" if is_preview else ""
    return f"has torch {version}{remark}, and the payload needs {minimum} or newer"


def why_python_is_unfit(version: str) -> str | None:
    """Return the end of a sentence that starts with an environment's name, or None if its Python will do."""
    if is_older(version, MINIMUM_PYTHON):
        return f"has Python {version}, and the payload needs {MINIMUM_PYTHON} or newer"
    return None
