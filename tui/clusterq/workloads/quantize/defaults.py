"""What a quantization gets for the things that it leaves unsaid, and what other jobs do with its settings."""

from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.plan.defaults import Defaults, short_name
from clusterq.plan.merge import merge
from clusterq.plan.model import Plan, Quantize
from clusterq.plan.recipes import find_recipe
from clusterq.plan.storage import Values
from clusterq.workloads.quantize.code_page import find_code_page
from clusterq_ptq.spec.export_formats import find_export_format
from clusterq_ptq.spec.recipes import AUTO
from clusterq_ptq.spec.schemes import COMPRESSED_RECIPES
from clusterq_ptq.spec.source.trainer import source_name


def quantize_defaults(plan: Plan) -> Defaults:
    job = plan.quantize
    assert job
    defaults: Defaults = {
        "name": f"ptq-{_model_name(job)}",
        "quantize.export_dir": str(default_export_dir(plan)),
    }
    if code_page := find_code_page(job.dataset) or find_code_page(job.eval_dataset or job.dataset):
        defaults["quantize.code_page"] = code_page
    if find_recipe(job.recipe, job.method).resumes:
        defaults["requeue.enabled"] = True
    if runs_in_one_process(job):
        defaults[plan.ranks_per_node_key] = 1
    return defaults


def default_export_dir(plan: Plan) -> Path:
    """Return the first choice. A submit numbers it if it is taken."""
    job = plan.quantize
    assert job
    if plan.output_path:
        return Path(plan.output_path)
    label = (
        job.recipe if job.recipe in (AUTO, *COMPRESSED_RECIPES) else find_recipe(job.recipe).format.lower()
    )
    words = [_model_name(job), short_name(label)]
    if job.method:
        words.append(job.method)
    return Path(plan.launch.workdir or "", "-".join(words))


def _model_name(job: Quantize) -> str:
    return short_name(source_name(job.model, job.adapter))


def runs_in_one_process(job: Quantize) -> bool:
    export_format = find_export_format(job.export_format)
    return bool(export_format.why_one_process) or not find_recipe(job.recipe, job.method).shards


def drop_unused_settings(merged: Values, given: Values) -> Values:
    """Drop a profile's quantization settings from other jobs, and refuse any that the user gave.

    `--device` is the exception: it serves the comm test too.
    """
    settings = merged.get("quantize")
    if not isinstance(settings, dict) or "model" in settings:
        return merged
    stray = set(given.get("quantize") or ()) & set(settings)
    if stray - set(Quantize.model_fields):
        return merged  # Validation names the misspelled key.
    if isinstance(merged.get("comm_test"), dict) and "device" in settings:
        merged = merge(merged, {"comm_test": {"device": settings["device"]}})
        stray.discard("device")
    if stray:
        flag = f"--{min(stray).replace('_', '-')}"
        raise BadInput(
            f"{flag} is for a quantization, and no model is given.", f"Add --model, or leave {flag} out."
        )
    return merge(merged, {"quantize": ""})
