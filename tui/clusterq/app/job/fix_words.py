"""An alert's fix in the app's words. It is written for the command line, where the app has keys and fields."""

import re

_STACKS_COMMAND = re.compile(r"`clusterq stacks[^`]*`")
_FLAGS = {
    "Run it with --time=": "Run it with a time limit of ",
    "with --requeue if": "with “Requeue” on if",
    "Raise --mem,": "Give it more memory,",
}


def in_app_words(fix: str, stacks_key: str) -> str:
    for flag, words in _FLAGS.items():
        fix = fix.replace(flag, words)
    return _STACKS_COMMAND.sub(lambda _: stacks_key or "The Stacks tab", fix)
