"""Why an export is above a limit, and what would lower its KL. All of it rests on the model's measured outputs."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context

from clusterq_ptq.spec.limit import DEFAULT_MAX_KL, Limits
from clusterq_ptq.spec.report import SensitivityReport
from clusterq_ptq.validation.quality import Difference, Quality

# For a format that rounds activations, as the export declares it: a recipe of its size that rounds them less.
_KINDER_TO_ACTIVATIONS = {
    "NVFP4": "general/ptq/nvfp4_weight_only-kv_fp16",
    "MXFP4": "w4a16",
    "W4A8_AWQ": "w4a16",
    "FP8": "fp8_dynamic",
}
_EIGHT_BIT_WEIGHTS_ALONE = "w8a16"
# The cache is worth a word if it causes this share of the KL.
_NOTABLE_SHARE = 0.2
# A module is worth leaving out if it causes this many times the KL that its share of the bytes would.
_NOTABLE_EXCESS = 2
_MOST_MODULES = 4


def explain_excess(quality: Quality, limits: Limits) -> str | None:
    """Return which limits the export is above, or None if it is within them."""
    served = quality.served
    assert served
    if not served.is_finite:
        return "The exported model's perplexity is not finite."
    sentences = []
    if not limits.allow_kl(served.kl.value):
        error = "" if served.kl.stderr is None else f" ± {served.kl.stderr:.2g}"
        sentences.append(
            f"The KL divergence is {served.kl.value:.4g}{error}, above the limit of {limits.kl:g}."
        )
    if not limits.allow_rise(served.rise_percent):
        sentences.append(
            f"Perplexity rose by {served.rise_percent:.1f}%, from {quality.source_perplexity.value:.2f} to "
            f"{served.perplexity.value:.2f}, above the limit of {limits.rise_percent:g}%."
        )
    return " ".join(sentences) or None


def how_to_accept(served: Difference, limits: Limits) -> str:
    flags = []
    if not limits.allow_kl(served.kl.value):
        two_digits = Context(prec=2, rounding=ROUND_FLOOR)
        flags.append(f"--max-kl {float(two_digits.create_decimal(served.kl.value).next_plus(two_digits)):g}")
    if not limits.allow_rise(served.rise_percent):
        flags.append(f"--max-perplexity-increase {math.floor(served.rise_percent) + 1}")
    return (
        "To accept it, serve or rename the kept folder: it is complete, so nothing has to run again. "
        f"{' '.join(flags)} allows it in later runs."
    )


def advise(
    quality: Quality, limits: Limits, weight_format: str | None, sensitivity: Sequence[SensitivityReport]
) -> list[str]:
    """Return advice on a fixed recipe's export. Above a limit, the smallest change that is enough comes first."""
    served = quality.served
    assert served
    advice = [_on_cache(quality, limits), _on_activations(quality, limits, weight_format)]
    if served.is_finite:
        advice.append(_on_layers(quality, sensitivity))
    if not served.is_within(limits) or served.kl.value > DEFAULT_MAX_KL:
        budget = DEFAULT_MAX_KL if limits.kl is None else limits.kl
        advice.append(f"--recipe auto finds the smallest mixture of formats within a KL of {budget:g}.")
    return [sentence for sentence in advice if sentence]


def _on_cache(quality: Quality, limits: Limits) -> str | None:
    served, without, added = quality.served, quality.without_kv_rounding, quality.kv_cache_kl
    if not (served and without and added and without.is_finite):
        return None
    if not served.is_within(limits) and without.is_within(limits):
        return f"Without the KV cache's rounding {_figures(without)}, so use --kv-cache none."
    is_notable = added.value > max(_NOTABLE_SHARE * served.kl.value, 2 * (added.stderr or 0))
    if is_notable and served.is_within(limits):
        share = added.value / served.kl.value
        return (
            f"The KV cache's rounding causes {share:.0%} of the KL. With --kv-cache none {_figures(without)}."
        )
    return None


def _on_activations(quality: Quality, limits: Limits, weight_format: str | None) -> str | None:
    alone = quality.with_weights_alone
    if not (alone and alone.is_finite):
        return None
    if not alone.is_within(limits):
        return f"Even with only the weights rounded {_figures(alone)}."
    cause = f"With only the weights rounded {_figures(alone)}, so the activations do the harm."
    if weight_format == "MIXED_PRECISION":
        return cause
    kinder = _KINDER_TO_ACTIVATIONS.get(weight_format or "", _EIGHT_BIT_WEIGHTS_ALONE)
    return f"{cause} Use --recipe {kinder}."


def _on_layers(quality: Quality, sensitivity: Sequence[SensitivityReport]) -> str | None:
    """Name the modules that cause the most KL for their size, if any stand out."""
    kl: dict[str, float] = {}
    size: dict[str, int] = {}
    for group in sensitivity:
        if group.size_bytes and group.kl > 0:
            kl[group.name] = group.kl
            size[group.name] = group.size_bytes
    all_kl, all_bytes = sum(kl.values()), sum(size.values())
    costly = [module for module in kl if kl[module] / all_kl >= _NOTABLE_EXCESS * size[module] / all_bytes]
    costly = sorted(costly, key=lambda module: -kl[module])[:_MOST_MODULES]
    if not costly:
        return None

    share_of_kl = sum(kl[module] for module in costly) / all_kl
    share_of_bytes = sum(size[module] for module in costly) / all_bytes
    assert quality.served
    caused_by_layers = (quality.without_kv_rounding or quality.served).kl.value
    left = max(0, quality.served.kl.value - share_of_kl * caused_by_layers)
    flags = " ".join(f"--skip-layers {module}" for module in costly)
    return (
        f"{share_of_kl:.0%} of the layers' KL comes from {share_of_bytes:.0%} of their bytes. "
        f"{flags} leaves those unquantized, for a KL of about {left:.2g}."
    )


def _figures(difference: Difference) -> str:
    return f"the KL is {difference.kl.value:.3g} and perplexity {difference.rise_percent:+.1f}%"
