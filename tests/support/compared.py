"""Run directories of jobs that have ended, written as a job would leave them."""

import json
import math
import time

from clusterq.plan.storage import to_toml
from clusterq.runs.record import Run
from clusterq.runs.store import default_runs_dir
from clusterq.runs.tracking import from_files
from clusterq.services.compare.comparison import Comparer
from clusterq.services.compare.members import Members, one_by_one


def ended_run(job_id, plan=None, log="", *, status=0, seconds=60, files=None, **fields):
    plan = plan or {"command": ["train.py"]}
    folder = default_runs_dir() / f"20270101-000000-train-{job_id}"
    folder.mkdir(parents=True)
    usual = {
        "name": "train",
        "created": time.time(),
        "cluster": "example",
        "user": "me",
        "workload": "quantize" if "quantize" in plan else "command",
        "script": str(folder / "job.sbatch"),
        "workdir": str(folder),
        "stdout": str(folder / "job.log"),
        "nodes": 1,
    }
    run = Run(folder, job_id=str(job_id), **usual | fields)
    run.save()
    run.plan_path.write_text(to_toml(plan))
    (folder / "job.log").write_text(log)
    ending = {"job_id": str(job_id), "restarts": 0, "status": status, "started": 1000, "time": 1000 + seconds}
    for name, content in ({"exit.json": ending} | (files or {})).items():
        text = content if isinstance(content, str) else json.dumps({"format": 1} | content)
        (folder / name).write_text(text)
    return run


def tracked_jobs(runs):
    return one_by_one(tracked for run in runs for tracked in from_files(run))


def compared(*runs, first_attempts=None):
    return Comparer().compare(Members(tracked_jobs(runs), {}, first_attempts or {}, []))


def training_log(rate, seed=0, steps=200, diverges_at=None):
    lines = []
    for step in range(1, steps + 1):
        loss = 1.2 + 100 * rate + 2 * math.exp(-step * rate * 40) + math.sin(step * (seed + 1)) / 30
        if diverges_at and step >= diverges_at:
            loss = math.nan if step > diverges_at + 10 else loss * 3 ** (step - diverges_at)
        lines.append(f"step {step} | loss {loss:.4f} | grad_norm {1 + math.cos(step) / 4:.3f}")
        if step % 25 == 0:
            lines.append(f"step {step} | eval_loss {loss + step / 2000:.4f} | eval_acc {1 / loss:.4f}")
    return "\n".join(lines) + "\n"


def sweep_runs():
    runs = []
    for rate in ("1e-4", "3e-4", "1e-3", "3e-3"):
        for seed in (1, 2):
            diverges = (rate, seed) == ("3e-3", 2)
            log = training_log(float(rate), seed, diverges_at=120 if diverges else None)
            plan = {"command": ["train.py", "--lr", rate, "--seed", str(seed), f"--out=runs/{rate}-{seed}"]}
            member = {
                "group": "train-3fa2c1",
                "position": len(runs),
                "params": {"lr": rate, "seed": str(seed)},
            }
            runs.append(
                ended_run(200 + len(runs), plan, log, status=int(diverges), seconds=5400, gpus=8, **member)
            )
    return runs


def quantization(job_id, recipe, size, kl, dataset="builtin", model="/models/m", seed=0):
    report = {
        "status": "published",
        "model": model,
        "export_bytes": round(size),
        "calibration": {"dataset": "builtin", "seed": seed},
        "quality": {"kl": kl, "top1_agreement": 1 - kl, "dataset": dataset, "samples": 32, "tokens": 9000},
    }
    plan = {"quantize": {"model": model, "recipe": recipe, "export_dir": f"/exports/{job_id}"}}
    return ended_run(job_id, plan, files={"report.json": report}, name="quantize")
