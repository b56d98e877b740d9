"""Plans and profiles as TOML, and validation errors in plain words."""

import pickle
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import tomlkit
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.base.files import FORMAT, read_user_text
from clusterq.base.toml import TooNested, parse_toml
from clusterq.plan.model import Plan

Values = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

_LONG_LIST = 90


def read_values(path: Path, what: str = "plan") -> Values:
    return parse_values(read_user_text(path, what), path, what)


def parse_values(text: str, path: Path, what: str = "plan") -> Values:
    """Read a plan's text. `path` is what messages call it."""
    try:
        values = parse_toml(text)
    except TooNested as error:
        raise BadInput(f"The {what} {path} {error}.", "The keys are listed in docs/plans.md.") from error
    except ValueError as error:
        raise BadInput(f"The {what} {path} is not valid TOML: {error}.", _advice_for(path, text)) from error
    version = values.pop("format", FORMAT)
    if str(version) != str(FORMAT):
        raise BadInput(
            f"The {what} {path} has format {version!r}, and this clusterq reads format {FORMAT}.",
            "Upgrade clusterq.",
        )
    return values


def _advice_for(path: Path, text: str) -> str:
    if path.suffix == ".py":
        return f"To run a program, put it after two dashes: clusterq submit -- {path}"
    if text.startswith("#!"):
        return "It looks like a script. sbatch needs those in a file, not a pipe."
    if text.lstrip().startswith("```"):
        return "Delete the ``` lines around it."
    if "\xa0" in text:
        return "It has no-break spaces, as text from a web page does. Replace them with plain ones."
    return 'Text needs straight quotes, as in time = "4:00:00".'


def validate(model: type[Model], values: Values, source: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelled key also makes the right one missing, and is the better thing to report.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        # Not chained: pydantic's text repeats the input, which may hold a token.
        raise _in_plain_words(model, first, source) from None


def _in_plain_words(model: type[BaseModel], details: ErrorDetails, source: str) -> BadInput:
    key = ".".join(str(part) for part in details["loc"] if part != "[key]")
    if key == "stages" and details["type"] == "extra_forbidden":
        return BadInput(f"{source} has stages, and this takes one job.", "`clusterq submit` takes it whole.")
    if details["type"] == "extra_forbidden":
        known = field_types(model)
        last = str(details["loc"][-1]).replace("-", "_").lower()
        same_name = [candidate for candidate in known if candidate.rpartition(".")[2] == last]
        hint = f"Did you mean {same_name[0]}? " if same_name else did_you_mean(key, known)
        return BadInput(
            f"{source} has an unknown key, {key}.", f"{hint}The keys are listed in docs/plans.md."
        )
    if details["type"] == "missing":
        return BadInput(f"{source} lacks {key}.", f"Add it, or give --{details['loc'][-1]}.")
    problem = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if details["type"] == "model_type":
        problem = f"must be a table, headed [{key}]"
    if key:
        return BadInput(f"{source}: {key} {problem}.")
    return BadInput(f"{source} {problem}.")


def field_types(model: type[BaseModel]) -> dict[str, Any]:
    """Return every key, those of tables in dotted form, with its type."""
    types = {}
    for name, field in model.model_fields.items():
        types[name] = field.annotation
        for kind in (field.annotation, *get_args(field.annotation)):
            if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
                types |= {f"{name}.{key}": inner for key, inner in field_types(kind).items()}
    return types


def plan_values(plan: Plan) -> Values:
    """Return what was said, as opposed to what a field falls back to."""
    return plan.model_dump(exclude_unset=True, exclude_none=True)


def to_toml(values: Values) -> str:
    # tomlkit takes milliseconds for a plan, and a sweep's thousand differ in a few words. So its parts are cached.
    keys, tables = "", ""
    for name, value in {"format": FORMAT, **values}.items():
        if isinstance(value, dict):
            tables += "\n" + _entry(name, pickle.dumps(value))
        elif name == "command" and isinstance(value, list):
            words = [_entry("word", pickle.dumps(word)).removeprefix("word = ")[:-1] for word in value]
            keys += f"command = {_list_of(words)}\n"
        else:
            keys += _entry(name, pickle.dumps(value))
    return keys + tables


@lru_cache(256)
def _entry(name: str, pickled: bytes) -> str:
    return tomlkit.dumps({name: _laid_out(pickle.loads(pickled))})


def _list_of(words: list[str]) -> str:
    on_one_line = f"[{', '.join(words)}]"
    if len(on_one_line) <= _LONG_LIST:
        return on_one_line
    return "[\n" + "".join(f"    {word},\n" for word in words) + "]"


def _laid_out(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _laid_out(inner) for key, inner in value.items()}
    if isinstance(value, list) and len(str(value)) > _LONG_LIST:
        items = tomlkit.array().multiline(True)
        items.extend(value)
        return items
    # TOML drops a newline that opens a multi-line string, and may rewrite carriage returns.
    if isinstance(value, str) and "\n" in value and not value.startswith("\n") and "\r" not in value:
        return tomlkit.string(value, multiline=True)
    return value
