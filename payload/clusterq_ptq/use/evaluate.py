"""`python -m clusterq_ptq.use.evaluate`: runs lm-eval on an export and on its source, and compares the scores."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from clusterq_ptq.sources.locate import download
from clusterq_ptq.spec.declaration import parse_arguments
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.spec.export_jobs import EvaluateSettings, backend_of, check_evaluation
from clusterq_ptq.spec.run_files import EVALUATION, LM_EVAL_OUTPUT
from clusterq_ptq.storage.files import write_json
from clusterq_ptq.use.environment import exit_status_of, gpu_count, program_environment, run_folder

# lm-eval's `results`: for each task, its scores by "METRIC,FILTER".
Results = dict[str, dict[str, Any]]


def evaluate() -> None:
    given = parse_arguments(EvaluateSettings, f"python -m {__package__}.evaluate", None)
    settings = EvaluateSettings(**given)
    check_evaluation(settings)
    # The export goes first, since it is the likelier of the two not to load.
    export = _run_lm_eval(settings, "export", {"pretrained": settings.model})
    source = _run_lm_eval(settings, "source", _source_arguments(settings)) if settings.source else {}
    scores = _side_by_side(source, export)
    evaluation = {"format": 1, "model": settings.model, "source": settings.source, "scores": scores}
    write_json(run_folder() / EVALUATION, evaluation)
    print(_table(scores))


def _source_arguments(settings: EvaluateSettings) -> dict[str, Any]:
    # The export has the tokenizer that a trainer's checkpoint may lack.
    arguments: dict[str, Any] = {"pretrained": settings.source}
    if Path(settings.model).is_dir():
        arguments["tokenizer"] = settings.model
    if settings.revision:
        arguments["revision"] = settings.revision
    if settings.adapter and backend_of(settings) == "hf":
        arguments["peft"] = _adapter_folder(settings.adapter, settings.adapter_revision)
    elif settings.adapter:
        arguments["lora_local_path"] = _adapter_folder(settings.adapter, settings.adapter_revision)
        # vLLM's default rank, 16, is lower than that of many adapters.
        arguments["max_lora_rank"] = 256
    return arguments


def _adapter_folder(adapter: str, revision: str | None) -> str:
    """Return the adapter as a folder: lm-eval would ask the hub for it at the base's revision."""
    if Path(adapter).is_dir():
        return adapter
    return str(download(adapter, ["adapter_*"], revision))


def _run_lm_eval(settings: EvaluateSettings, side: str, model_arguments: dict[str, Any]) -> Results:
    """Return one model's results. It has a process of its own, whose end frees the GPUs."""
    folder = run_folder() / LM_EVAL_OUTPUT / side
    if not _result_files(folder):  # A requeued job has those of the side that it finished.
        print(f"clusterq: evaluating the {side}, {model_arguments['pretrained']}", flush=True)
        command = _command(settings, model_arguments, folder)
        status = subprocess.run(command, env=program_environment()).returncode
        if status or not _result_files(folder):
            raise JobError(f"lm-eval failed on the {side}.", "Its own error is above.")
    return dict(json.loads(_result_files(folder)[-1].read_bytes())["results"])


def _result_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/results_*.json"))


def _command(settings: EvaluateSettings, model_arguments: dict[str, Any], folder: Path) -> list[str]:
    backend = backend_of(settings)
    if backend == "vllm":
        placement: dict[str, Any] = {"tensor_parallel_size": gpu_count()}
    elif settings.device == "cuda":
        placement = {"parallelize": gpu_count() > 1}
    else:
        placement = {}
    command = [sys.executable, "-m", "lm_eval", f"--model={backend}", f"--device={settings.device}"]
    # As JSON, a path may hold commas and equals signs.
    command.append(f"--model_args={json.dumps(model_arguments | placement)}")
    command += [f"--tasks={','.join(settings.tasks)}", f"--output_path={folder}"]
    if settings.device == "cuda":
        command.append("--batch_size=auto")
    if settings.include_path:
        command.append(f"--include_path={settings.include_path}")
    if settings.limit:
        command.append(f"--limit={settings.limit}")
    if settings.trust_remote_code:
        command.append("--trust_remote_code")
    return command + settings.flags


def _side_by_side(source: Results, export: Results) -> list[dict[str, Any]]:
    scores = []
    for task, of_export in export.items():
        for key in of_export:
            metric, comma, answer_filter = key.partition(",")
            if not comma or metric.endswith("_stderr"):
                continue
            score: dict[str, Any] = {"task": task, "metric": metric if answer_filter == "none" else key}
            for side, values in (("source", source.get(task, {})), ("export", of_export)):
                score[side] = _number(values.get(key))
                score[f"{side}_stderr"] = _number(values.get(f"{metric}_stderr,{answer_filter}"))
            scores.append(score)
    return scores


def _number(value: object) -> float | None:
    """lm-eval writes "N/A" for a figure that it does not have."""
    return float(value) if isinstance(value, int | float) and abs(value) < float("inf") else None


def _table(scores: list[dict[str, Any]]) -> str:
    rows = [["Task", "Metric", "Source", "Export", "Change"]]
    for score in scores:
        has_both = score["source"] is not None and score["export"] is not None
        change = f"{score['export'] - score['source']:+.4f}" if has_both else ""
        rows.append([score["task"], score["metric"], _cell(score, "source"), _cell(score, "export"), change])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)


def _cell(score: dict[str, Any], side: str) -> str:
    value, error = score[side], score[f"{side}_stderr"]
    if value is None:
        return ""
    return f"{value:.4f}" if error is None else f"{value:.4f} +- {error:.4f}"


if __name__ == "__main__":
    sys.exit(exit_status_of(evaluate))
