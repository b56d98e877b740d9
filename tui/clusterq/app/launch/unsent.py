"""Keeping a plan that was typed and never submitted, so that it can be offered again."""

from contextlib import suppress
from pathlib import Path

from clusterq.app.launch.form import PlanForm, field_of
from clusterq.base.errors import ClusterqError
from clusterq.base.folders import state_dir

# How long a screen that closes waits for a slow disk.
SECONDS_TO_KEEP_A_PLAN = 2


def unsent_path() -> Path:
    return state_dir() / "unsent-plan.toml"


def keep_unsent(form: PlanForm) -> None:
    """Store a form that is about to be replaced or closed. A field that cannot be stored is left out."""
    for key in form.texts:
        try:
            field_of(key).parse(form.texts[key])
        except ClusterqError:
            form = form.with_text(key, "")
    with suppress(ClusterqError):
        form.save(unsent_path())
