"""Failures that are reported in one line, without a traceback, and the codes by which `why` knows them."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from enum import Enum
from typing import Any

# Starts the line of the log in which the job reports its failure.
ERROR_PREFIX = "clusterq_ptq: error: "
_NO_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
_GPU_ALLOCATOR = re.compile(r"CUDA|HIP|CUBLAS|CUDNN|CUSOLVER|OutOfMemoryError")
_DEVICE_FAULT = re.compile(r"(CUDA|HIP|cuDNN|NCCL)( driver)? error|CUBLAS_STATUS|on the same device")


# Jupyter and TensorBoard may run on Python 3.10, which has no StrEnum.
class ErrorCode(str, Enum):  # noqa: UP042
    """What went wrong, as an `error` event stores it. A value never changes once it is released."""

    BAD_INPUT = "bad-input"
    FAILED = "failed"  # The message says all that there is to say.
    UNEXPECTED = "unexpected"  # An exception that nothing foresaw. The log has its traceback.
    GPU_OUT_OF_MEMORY = "gpu-out-of-memory"
    HOST_OUT_OF_MEMORY = "host-out-of-memory"
    DISK_FULL = "disk-full"
    NO_GPU = "no-gpu"
    TOO_FEW_GPUS = "too-few-gpus"
    GPU_FAULT = "gpu-fault"
    LOST_RANK = "lost-rank"  # The cause is with another rank.

    def __str__(self) -> str:
        return self.value


class JobError(Exception):
    """The job cannot finish. The message names the cause and the fix, and the code names its kind."""

    code = ErrorCode.FAILED
    exit_status = 1

    def __init__(
        self,
        cause: str,
        fix: str = "",
        *,
        code: ErrorCode | None = None,
        origin: str | None = None,
        said_by_rank_zero: bool = False,
    ) -> None:
        super().__init__(f"{cause} {fix}" if fix else cause)
        # The login node shows the two apart.
        self.cause = cause
        self.fix = fix
        self.code = code or self.code
        self._origin = origin
        # Every rank raises this same error, so only rank 0 prints it.
        self.said_by_rank_zero = said_by_rank_zero

    @property
    def origin(self) -> str | None:
        """Return the words of the library or the system behind this error. `raise ... from` supplies them."""
        if self._origin or self.__cause__ is None:
            return self._origin
        if isinstance(self.__cause__, JobError):
            return self.__cause__.origin
        return one_line(self.__cause__)

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors travel between ranks by pickle, which drops `__cause__`.
        return type(self), self.args, vars(self) | {"_origin": self.origin}


class JobRefused(JobError):
    """The command line, or a file that it names, is wrong. Running it again will not help."""

    code = ErrorCode.BAD_INPUT
    exit_status = 2


def is_out_of_memory(error: BaseException) -> bool:
    # By name, so that this module needs no torch.
    return type(error).__name__.endswith("MemoryError") or bool(_NO_MEMORY.search(str(error)))


def out_of_memory_code(error: BaseException) -> ErrorCode:
    """Return which memory ran out, for an error that `is_out_of_memory` accepts."""
    if _GPU_ALLOCATOR.search(f"{type(error).__name__}: {error}"):
        return ErrorCode.GPU_OUT_OF_MEMORY
    return ErrorCode.HOST_OUT_OF_MEMORY


def is_machine_fault(error: BaseException) -> bool:
    """Return whether the machine failed. Such an error says nothing about the model or the export."""
    return is_out_of_memory(error) or bool(_DEVICE_FAULT.search(str(error)))


def one_line(error: BaseException, limit: int = 300) -> str:
    """Return a library's message, cut to fit inside one of ours."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else text[:limit] + " [...]"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to put in front of a fix, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean {by_lower_case[close[0]]}? " if close else ""
