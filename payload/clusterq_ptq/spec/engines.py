"""Which engine loads which export, and on which GPUs. Everything that clusterq says of that comes from here.

The tests hold all that is said of vLLM against its own loader. The other engines were not run.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from clusterq_ptq.spec.gpus import GENERATIONS
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS

VLLM, SGLANG, TRTLLM = "vLLM", "SGLang", "TensorRT-LLM"
# By the value of --engine.
ENGINES = {"vllm": VLLM, "sglang": SGLANG, "trtllm": TRTLLM}
VLLM_VERSION = "0.33.0"
SGLANG_VERSION = "0.5.23"


@dataclass(frozen=True)
class Support:
    # The engines that load the format, each with the oldest GPUs on which it does.
    engines: Mapping[str, str]
    # The oldest GPUs with arithmetic for the format. Older ones unpack the weights, and only save memory.
    native: str = "Ampere"
    # Where an engine needs newer GPUs for experts in this format. None means that it has no kernel for them.
    for_experts: Mapping[str, str | None] = field(default_factory=dict)
    # The newest GPUs for which the engines have a kernel, if later ones lack it.
    newest: str | None = None

    def oldest(self, engine: str, *, in_experts: bool) -> str | None:
        for_linears = self.engines.get(engine)
        return self.for_experts.get(engine, for_linears) if in_experts else for_linears


_MARLIN = {VLLM: "Turing", SGLANG: "Ampere"}
# No engine is known to load any other format.
FORMATS = {
    # In ModelOpt's layout, by the names that `format_name` gives.
    "NVFP4": Support(_MARLIN | {TRTLLM: "Blackwell"}, "Blackwell"),
    "W4A16_NVFP4": Support({VLLM: "Turing"}),
    "FP8": Support({VLLM: "Ampere", SGLANG: "Ada", TRTLLM: "Ada"}, "Ada"),
    "FP8_PER_CHANNEL_PER_TOKEN": Support({VLLM: "Ampere", TRTLLM: "Ada"}, "Ada", {VLLM: None}),
    "MXFP8": Support({VLLM: "Ampere", SGLANG: "Blackwell"}, "Blackwell"),
    "W4A16_AWQ": Support({TRTLLM: "Ampere"}),
    "W4A8_AWQ": Support({TRTLLM: "Ada"}, "Ada"),
    "W8A16": Support({TRTLLM: "Ampere"}),
    "W8A8_SQ_PER_CHANNEL": Support({}),
    "MXFP4": Support({}, "Blackwell"),
    # In compressed-tensors' layout, by the families of `schemes`.
    "w4a16": Support(_MARLIN),
    "w8a16": Support(_MARLIN),
    "nvfp4a16": Support(_MARLIN),
    "nvfp4": Support(_MARLIN, "Blackwell"),
    "w8a8": Support(_MARLIN, for_experts={SGLANG: None}, newest="Hopper"),
    "fp8": Support(_MARLIN, "Ada", {SGLANG: "Ada"}),
    "fp8_dynamic": Support(_MARLIN, "Ada", {SGLANG: "Ada"}),
    # SGLang's fallback to Marlin takes no blocks. Ada multiplies them with Triton, and not with CUTLASS.
    "fp8_block": Support({VLLM: "Turing", SGLANG: "Ada"}, "Hopper"),
}
_BLOCK_SIZES = {"NVFP4": 16, "W4A16_NVFP4": 16, "MXFP8": 32}  # the only ones with kernels
VLLM_KV_CACHES = ("FP8", "NVFP4")

# By the class that config.json names. vLLM has more, but some of its classes misread ModelOpt's layout.
VLLM_ARCHITECTURES = frozenset(
    """
    BloomForCausalLM Cohere2ForCausalLM DeepseekV3ForCausalLM FalconForCausalLM GPT2LMHeadModel
    GPTJForCausalLM GPTNeoXForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration
    Gemma4ForCausalLM GemmaForCausalLM Glm4ForCausalLM Glm4MoeForCausalLM GptOssForCausalLM
    GraniteForCausalLM GraniteMoeForCausalLM Lfm2ForCausalLM Llama4ForConditionalGeneration LlamaForCausalLM
    MiniMaxM2ForCausalLM Mistral3ForConditionalGeneration MistralForCausalLM MixtralForCausalLM
    NemotronForCausalLM NemotronHForCausalLM OPTForCausalLM Olmo2ForCausalLM OlmoeForCausalLM
    Phi3ForCausalLM PhiForCausalLM Qwen2ForCausalLM Qwen2MoeForCausalLM Qwen2_5_VLForConditionalGeneration
    Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM Qwen3VLForConditionalGeneration
    Qwen3VLMoeForConditionalGeneration Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration
    SmolLM3ForCausalLM Starcoder2ForCausalLM
    """.split()
)
# What an export can have besides its formats. A cache in a `_cast` format stores no scales.
CACHE_SCALES, QUANTIZED_HEAD = "a calibrated KV cache", "a quantized head"
QUANTIZED_EXPERTS = "quantized experts"
# The formats and features that vLLM's class for an architecture cannot load, in ModelOpt's layout.
VLLM_GAPS: dict[str, Collection[str]] = {
    "BloomForCausalLM": ("FP8", "NVFP4", "W4A16_NVFP4"),
    "GPT2LMHeadModel": (CACHE_SCALES,),
    "GPTJForCausalLM": (CACHE_SCALES,),
    "GPTNeoXForCausalLM": (CACHE_SCALES,),
    "GptOssForCausalLM": (
        QUANTIZED_EXPERTS,
        "FP8",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "MXFP8",
        "NVFP4",
        "W4A16_NVFP4",
    ),
    "Lfm2ForCausalLM": (CACHE_SCALES,),
    "Llama4ForConditionalGeneration": ("MXFP8",),
    "Qwen3NextForCausalLM": (QUANTIZED_HEAD,),
}
# The same for compressed-tensors. Bloom's class cuts every tensor of its attention into heads, scales and all.
VLLM_COMPRESSED_GAPS: dict[str, Collection[str]] = {
    "BloomForCausalLM": ("w4a16", "w8a16", "fp8", "fp8_block", "nvfp4", "nvfp4a16"),
    "GPT2LMHeadModel": (CACHE_SCALES,),
    "GPTJForCausalLM": (CACHE_SCALES,),
    "GptOssForCausalLM": (QUANTIZED_EXPERTS,),
    "Lfm2ForCausalLM": (CACHE_SCALES,),
    "Qwen3NextForCausalLM": (QUANTIZED_HEAD,),
}
# Where vLLM reads the lists of layers by names of its own, without mapping the checkpoint's to them.
VLLM_RENAMES = {
    "GPTJForCausalLM": {".q_proj": ".qkv_proj"},
    "Lfm2ForCausalLM": {".conv.": ".short_conv."},
    "GPTNeoXForCausalLM": {"embed_out": "lm_head"},
    "GptOssForCausalLM": {".self_attn": ".attn"},
    "MiniMaxM2ForCausalLM": {".block_sparse_moe": ".mlp"},
}


def vllm_gaps(architecture: str | None, layout: str) -> Collection[str]:
    gaps = VLLM_COMPRESSED_GAPS if layout == COMPRESSED_TENSORS else VLLM_GAPS
    return gaps.get(architecture or "", ())


def format_name(entry: Mapping[str, Any], *, has_input_scale: bool) -> str:
    """Return a layer's `quant_algo`, qualified where that one name covers layouts that engines treat apart."""
    algorithm = str(entry["quant_algo"])
    block = entry.get("group_size")
    if algorithm == "FP8" and not has_input_scale:
        return "FP8 without input scales"
    if block and block != _BLOCK_SIZES.get(algorithm, block):
        return f"{algorithm} in blocks of {block}"
    return algorithm


def engines_for(formats: Collection[str]) -> dict[str, str]:
    """Return the engines that load all of these formats, each with the oldest GPUs on which it does."""
    engines = {}
    for engine in (VLLM, SGLANG, TRTLLM):
        needs = [FORMATS[name].engines.get(engine, "") if name in FORMATS else "" for name in formats]
        if all(needs):
            engines[engine] = _newest(needs)
    return engines


def newest_gpus(formats: Collection[str]) -> str | None:
    """Return the last generation with kernels for all of these formats, if a later one lacks any."""
    ends = [FORMATS[name].newest for name in formats if name in FORMATS]
    return min(filter(None, ends), key=GENERATIONS.__getitem__, default=None)


def serving_gpus(formats: Collection[str]) -> str:
    """Say on which GPUs some engine serves these formats."""
    engines = engines_for(formats)
    if not formats:
        return "any"
    if not engines:
        return "none known"
    oldest = min(engines.values(), key=GENERATIONS.__getitem__)
    if newest := newest_gpus(formats):
        return f"{oldest} to {newest}"
    native = _newest([FORMATS[name].native for name in formats])
    return f"{oldest} or newer" if native == oldest else f"{oldest} or newer, natively from {native}"


def architecture_of(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else "a model that names no architecture"


def _newest(generations: Collection[str]) -> str:
    """Return the newest of these. What is listed starts at Ampere, before which GPUs have no bfloat16."""
    return max(["Ampere", *generations], key=GENERATIONS.__getitem__)
