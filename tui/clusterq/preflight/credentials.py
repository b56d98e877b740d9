"""The check that no known credential is written into the job's script."""

from collections.abc import Iterator

from clusterq.base.findings import Finding
from clusterq.plan.draft import Draft
from clusterq.plan.secrets import has_url_password, hide_credentials, redact
from clusterq.plan.storage import plan_values
from clusterq.plan.texts import texts_in

CREDENTIAL_RULE = "token-in-plan"
_FIX = "Export it in your shell instead; the job inherits your environment."


def check_credentials(draft: Draft) -> Iterator[Finding]:
    """Yield findings about tokens and passwords in the plan.

    The run directory is private, but Slurm keeps the script, and `ps` shows a command to the whole node.
    """
    for key, text in texts_in(plan_values(draft.plan)):
        if hide_credentials(text, draft.secrets) != text:
            message = f"{redact(key)} holds a token, which would be written into the job script."
            yield Finding(CREDENTIAL_RULE, "error", message, _FIX)
            return
        if has_url_password(text):
            message = f"{redact(key)} holds a password, and Slurm keeps a copy of every script."
            yield Finding("password-in-plan", "warning", message, _FIX)
