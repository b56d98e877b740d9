"""Makes generation stop at the token with which a fine-tuned model ends its answers.

Training with a chat template often changes the tokenizer's EOS. peft saves that tokenizer, but no generation
config, and with the base's alone transformers would generate past the end of each answer.
"""

import json
from pathlib import Path
from typing import Any

from clusterq_ptq.data.samples import load_tokenizer
from clusterq_ptq.spec.source.files import LocalFolder
from clusterq_ptq.spec.source.parts import SourceParts
from clusterq_ptq.spec.source.side_files import eos_token_of, has_tokenizer

_GENERATION_CONFIG = "generation_config.json"


def stop_at_new_eos(folder: Path, parts: SourceParts, trust_remote_code: bool) -> None:
    """Add the tokenizer's EOS to the generation config in `folder`, if it is not the base tokenizer's."""
    if not has_tokenizer(parts.described) or eos_token_of(parts.tokenizer) == eos_token_of(parts.described):
        return
    files = LocalFolder(folder)
    settings = files.table(_GENERATION_CONFIG) or _token_settings(files.config)
    listed = settings.get("eos_token_id")
    stops = [token for token in (listed if isinstance(listed, list) else [listed]) if token is not None]
    eos = load_tokenizer(folder, trust_remote_code).eos_token_id
    if eos is None or eos in stops:
        return
    path = folder / _GENERATION_CONFIG
    # It is a link to the base's own file.
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(settings | {"eos_token_id": [eos, *stops]}, indent=2) + "\n")


def _token_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return what transformers takes from config.json where a model has no generation config."""
    config = (config.get("text_config") or {}) | config
    return {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
