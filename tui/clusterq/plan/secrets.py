"""Credentials. They travel in the job's environment, and not in a script, a plan or a message.

Nothing can tell every secret from every setting, so what protects a user's text is that its stored copies are
private. A job is changed or refused only for a known credential: a token in its issuer's own form, or the value
of a variable that a well-known tool reads its key from. A guess does no more than hide a word in a message.
"""

import os
import re
from collections.abc import Mapping

from clusterq.plan.merge import merge
from clusterq.plan.storage import Values

HIDDEN = "[hidden]"
CREDENTIAL_VARIABLES = frozenset(
    """
    HF_TOKEN HF_HUB_TOKEN HUGGING_FACE_HUB_TOKEN HUGGINGFACE_HUB_TOKEN HUGGINGFACE_TOKEN MODELSCOPE_API_TOKEN
    WANDB_API_KEY COMET_API_KEY NEPTUNE_API_TOKEN SWANLAB_API_KEY CLEARML_API_SECRET_KEY MLFLOW_TRACKING_TOKEN
    MLFLOW_TRACKING_PASSWORD DATABRICKS_TOKEN KAGGLE_KEY NGC_API_KEY NGC_CLI_API_KEY NVIDIA_API_KEY
    AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AZURE_CLIENT_SECRET AZURE_STORAGE_KEY AZURE_OPENAI_API_KEY
    OPENAI_API_KEY ANTHROPIC_API_KEY GOOGLE_API_KEY GEMINI_API_KEY GITHUB_TOKEN GH_TOKEN GITLAB_TOKEN
    APPTAINER_DOCKER_PASSWORD SINGULARITY_DOCKER_PASSWORD PGPASSWORD
    """.split()
)
# A shorter value is a stand-in, such as the OPENAI_API_KEY=EMPTY of a local server.
_SHORTEST_CREDENTIAL = 8
# Longer stand-ins that are usual there.
_NO_KEY = re.compile(
    r"(?i)(sk-)?(not?[-_](key[-_])?(needed|required|used)|token-abc123|lm-studio|placeholder|dummy[-_]key)"
)
# A shorter value could turn up in other text by chance.
_DISTINCTIVE_LENGTH = 20

# A folder such as hf_<commit hash> is no token, nor is any part of a path. After the // of a URL, one may stand.
_ISSUED = re.compile(
    r"(?<![^/]/)(?<!^/)\b(?:hf|gh[pousr])_(?![0-9a-f]{32}\b|[0-9a-f]{40,}\b)[A-Za-z0-9]{30,}\b"
    r"|\bgithub_pat_\w{60,}|\bnvapi-[\w-]{60,}|\bwandb_v1_\w{60,}"
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]{0,200}:[^/\s@$]{1,400}(?=@(?!sha256:))")
# NAME=value, and the default in ${NAME:-value}.
_ASSIGNED = re.compile(rf"""\b(?:{"|".join(sorted(CREDENTIAL_VARIABLES))})(?:=|:-|:=)["']?([\w+/=.-]+)""")
_STAND_IN = re.compile(r"(?i)your|here\b|xxxx|change_?me|example|dummy|^[/.]")

# The guess: a name that speaks of a secret, with a value that is no word or path.
_SECRET_NAME = re.compile(r"(?i)(?:^|[-_])(?:token|secret|passw(?:or)?d|(?:api)?key)(?:_\d+)?$")
_LABELLED_VALUE = re.compile(
    r"""(?<![\w-])(--[\w-]{1,100}(?= )|[\w-]{1,100}(?==))[= ]["']?(\w[\w+.-]{15,})"""
)
_RANDOM_LOOKING = re.compile(r"[A-Za-z0-9]{16}")


def is_credential(name: str, value: str) -> bool:
    """Tell whether a variable is known to hold a credential."""
    if name in CREDENTIAL_VARIABLES and len(value) >= _SHORTEST_CREDENTIAL and not _NO_KEY.fullmatch(value):
        return True
    return bool(_ISSUED.search(value) or _URL_PASSWORD.search(value))


def is_stand_in(value: str) -> bool:
    """Tell whether a value only marks the place for a credential, as hf_your_token_here does."""
    return bool(_STAND_IN.search(value))


def hide_credentials(text: str, known: Mapping[str, str] | None = None, mark: str = HIDDEN) -> str:
    """Put `mark` for each known credential, among them the values of those in `known` and the environment."""
    variables = {**os.environ, **(known or {})}
    values = {variables.get(name, "") for name in CREDENTIAL_VARIABLES}
    values.update(_ASSIGNED.findall(text))
    for value in values:
        if len(value) >= _DISTINCTIVE_LENGTH and not is_stand_in(value):
            text = text.replace(value, mark)
    return _ISSUED.sub(mark, text)


def has_url_password(text: str) -> bool:
    return bool(_URL_PASSWORD.search(text))


def redact(text: str) -> str:
    """Hide whatever may be a secret. This guesses, so it is for messages, never for what is stored or run."""
    text = _URL_PASSWORD.sub(HIDDEN, hide_credentials(text))
    for name, value in os.environ.items():
        if _seems_secret(name, value):
            text = text.replace(value, HIDDEN)
    return _LABELLED_VALUE.sub(_hide_labelled, text)


def redact_variable(name: str, value: str) -> str:
    """Hide the whole value of a variable that is named like a secret, and otherwise what `redact` hides."""
    return HIDDEN if name in CREDENTIAL_VARIABLES or _SECRET_NAME.search(name) else redact(value)


def _hide_labelled(match: re.Match[str]) -> str:
    name, value = match.groups()
    return match[0].removesuffix(value) + HIDDEN if _seems_secret(name, value) else match[0]


def _seems_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) and _RANDOM_LOOKING.search(value))


def lift_secrets(values: Values) -> tuple[Values, dict[str, str]]:
    """Return the values with the variables that hold credentials reduced to their names, and those variables."""
    values = merge(values)
    runtime = values.get("runtime")
    env = runtime.get("env", {}) if isinstance(runtime, dict) else {}
    if not isinstance(env, dict):
        return values, {}
    secrets = {}
    for name in list(env):
        if is_credential(name, str(env[name])):
            secrets[name] = str(env.pop(name))
    if secrets:
        values = merge(values, {"runtime": {"pass_env": list(secrets)}})
    return values, secrets
