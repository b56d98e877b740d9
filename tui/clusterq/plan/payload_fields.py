"""The payload's declared options as fields of a plan."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from clusterq.plan.values import Line, as_seconds, as_text, not_a_truth_value
from clusterq_ptq.spec.declaration import DeclaredOption, declared_options

# Stored plans hold values of these that the payload refuses. Such a plan opens, and preflight refuses it.
_JUDGED_BY_PREFLIGHT = ("seq_len", "kv_cache")


def payload_fields(settings: type) -> dict[str, Any]:
    """Return each option's type and default, as pydantic's `create_model` takes them."""
    fields: dict[str, Any] = {}
    for name, declared in declared_options(settings).items():
        kind = _value_type(declared)
        if declared.is_required:
            fields[name] = (kind, ...)
        elif declared.repeats:
            fields[name] = (list[kind], [])  # type: ignore[valid-type]
        elif declared.kind is bool or declared.option.is_pinned:
            fields[name] = (kind, declared.default)
        else:
            fields[name] = (kind | None, None)
    return fields


def _value_type(declared: DeclaredOption) -> Any:
    if declared.kind is bool:
        return bool
    prepare = BeforeValidator(as_text if declared.kind is str else not_a_truth_value)
    if declared.name in _JUDGED_BY_PREFLIGHT:
        return Line if declared.kind is str else Annotated[declared.kind, prepare]
    if declared.option.choices:
        return Literal[declared.option.choices]
    if declared.metavar == "SECONDS":
        return Annotated[declared.kind, BeforeValidator(as_seconds), prepare, AfterValidator(declared.check)]
    return Annotated[declared.kind, prepare, AfterValidator(declared.check)]
