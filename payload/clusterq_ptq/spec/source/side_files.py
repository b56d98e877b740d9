"""The files beside the weights that belong to a model. No other is downloaded, or copied to an export."""

import re
from fnmatch import fnmatchcase

from clusterq_ptq.spec.source.files import CONFIG, ModelFiles
from clusterq_ptq.spec.source.remote_code import TOKENIZER_CONFIG, declared_modules, follow_imports
from clusterq_ptq.spec.source.weights import MTP_HEAD, has_weights, weight_files

# Any one of these is a whole vocabulary.
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "*.tiktoken",
    "tiktoken.model",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "prophetnet.tokenizer",
    "vocab.txt",
)
# vocab.json needs one of these beside it.
MERGES = ("merges.txt", "bpe.codes", "source.spm")
_CONFIGS_WITH_CLASSES = (
    TOKENIZER_CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TOKENIZER_FILES = (
    *VOCABULARIES,
    *MERGES,
    TOKENIZER_CONFIG,
    *"vocab.json added_tokens.json special_tokens_map.json".split(),
    *"emoji.json normalizer.json target.spm word_shape.json word_pronunciation.json".split(),
    *CHAT_TEMPLATES,
)
_TOKENIZERS_WITHOUT_FILES = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
_TOKENIZER_AND_PROCESSOR = (*_TOKENIZER_FILES, *_CONFIGS_WITH_CLASSES)
# What transformers reads, as glob patterns.
LOADED_FILES = (*_TOKENIZER_AND_PROCESSOR, "generation_config.json")
_SENTENCE_TRANSFORMERS = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_Pooling/config.json",
    "[0-9]_Dense/config.json",
    "[0-9]_Dense/model.safetensors",
)
# Code that no config names: transformers looks for the first, and vLLM takes the others as plugins.
_CUSTOM_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
_PARSER_PLUGIN = re.compile(r"(?!test)[\w-]*(reasoning|tool|tool_?call)_parser(_\w+)?\.py")
_SECOND_TOKENIZER_FOLDER = re.compile(r"\w*(tokenizer|processor)")
# LICENSE, Notice.txt, MODEL_LICENSE.md or LICENSE-APACHE, but not license_plates.txt.
_LICENCE = re.compile(
    r"((?i:licen[sc]e|notices?|copying|use_policy)"
    r"|([A-Z][\w .-]*[ _-])?(LICEN[SC]E|NOTICES?)([ _.-](?!KEY)[A-Z][\w .-]*?)?)"
    r"(\.(md|txt|rst|pdf))?"
)


def side_files(files: ModelFiles) -> list[str]:
    """Return the files that go to an export unchanged."""
    names = {name for name in files.names if _is_known_by_name(name)}
    names.update(filter(files.has, _CUSTOM_GENERATE))
    modules = [name for name in names if name.endswith(".py")]
    for config in (CONFIG, *_CONFIGS_WITH_CLASSES):
        modules += declared_modules(files.table(config))
    code = follow_imports(files, modules)
    # The export writes its own description of its weights.
    resources = {name for name in code.resources if name != CONFIG and "quant" not in name}
    return sorted(names | code.modules | resources)


def has_tokenizer(files: ModelFiles) -> bool:
    settings = files.table(TOKENIZER_CONFIG)
    if "auto_map" in settings or any(declared_modules(files.config, ("AutoTokenizer",))):
        return True  # Its own class may read any file.
    if settings.get("tokenizer_class") in _TOKENIZERS_WITHOUT_FILES:
        return True
    if any(matches_any(name, VOCABULARIES) for name in files.names):
        return True
    return files.has("vocab.json") and any(map(files.has, MERGES))


def eos_token_of(files: ModelFiles) -> object:
    token = files.table(TOKENIZER_CONFIG).get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def tokenizer_files(files: ModelFiles) -> set[str]:
    """Return the files that make up one tokenizer, which must not be mixed with another's."""
    names = {name for name in files.names if matches_any(name, _TOKENIZER_FILES)}
    code = follow_imports(files, declared_modules(files.table(TOKENIZER_CONFIG)))
    return names | code.modules | (code.resources - {CONFIG})


def unloaded_weights(files: ModelFiles) -> list[str]:
    """Return the files of a multi-token-prediction head, which a server reads and transformers does not."""
    heads = set(filter(MTP_HEAD.fullmatch, files.names))
    if heads and has_weights(files):
        heads -= set(weight_files(files))
    return sorted(heads)


def matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    """As in a shell, a star matches neither a slash nor the dot of a hidden file."""
    if name.rpartition("/")[2].startswith("."):
        return False
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)


def _is_known_by_name(name: str) -> bool:
    folder, _, leaf = name.rpartition("/")
    if _SECOND_TOKENIZER_FOLDER.fullmatch(folder):
        return matches_any(leaf, _TOKENIZER_AND_PROCESSOR)
    if _LICENCE.fullmatch(name) or _PARSER_PLUGIN.fullmatch(name):
        return True
    return matches_any(name, LOADED_FILES + _SENTENCE_TRANSFORMERS)
