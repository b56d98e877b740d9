"""Finding and filling `{NAME}` in a plan's text.

Only a name in braces is a placeholder, so JSON, `${VARIABLE}` and `{1..3}` stay as they are. `{{NAME}}` gives `{NAME}`.
"""

import re
from collections.abc import Iterator, Mapping

from clusterq.plan.storage import Values
from clusterq.plan.sweep.lists import NAME
from clusterq.plan.texts import Place, places_in, with_text

_BRACES = re.compile(rf"\{{\{{(?P<escaped>{NAME})}}}}|(?<!\$)(?<!%q)\{{(?P<name>{NAME})}}", re.ASCII)


def places_with_braces(values: Values) -> list[Place]:
    return [place for place in places_in(values) if _BRACES.search(place.text)]


def filled(values: Values, fills: Mapping[str, str]) -> Values:
    for place in places_with_braces(values):
        values = with_text(values, place.path, filled_text(place, fills))
    return values


def placeholders_in(place: Place) -> Iterator[re.Match[str]]:
    return (match for match in _BRACES.finditer(place.text) if match["name"])


def filled_text(place: Place, fills: Mapping[str, str]) -> str:
    """Return the text with the values in it. They are not searched for placeholders in their turn."""

    def replacement(match: re.Match[str]) -> str:
        if match["escaped"]:
            return match[0][1:-1]
        if match["name"] not in fills:
            return match[0]
        value = fills[match["name"]]
        # A placeholder that is all of the code stands for code.
        if place.is_code and match[0] == place.text.strip():
            return value
        return place.written(value, match.start())

    return _BRACES.sub(replacement, place.text)


def fill_in(text: str, fills: Mapping[str, str]) -> str:
    return filled_text(Place((), text, "plain"), fills)
