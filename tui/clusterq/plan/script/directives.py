"""The #SBATCH lines."""

import re

from clusterq.plan.model import Plan, Resources


def directive_lines(plan: Plan) -> list[str]:
    resources, requeue = plan.resources, plan.requeue
    job = "%A_%a" if resources.array else "%j"
    mail_type = resources.mail_type
    if resources.mail_user and not mail_type:
        mail_type = "END,FAIL"
    error_log = resources.error
    if plan.launch.separate_stderr and not error_log:
        error_log = f"clusterq-{job}.err"
    # Any job may be requeued after a node failure, which would otherwise empty its log.
    open_mode = None if resources.has_directive("--open-mode") else "append"
    signal = None
    if requeue.enabled and requeue.warn_seconds and not plan.body:
        signal = f"B:USR1@{requeue.warn_seconds}"
    options = {
        "job-name": plan.name,
        "account": resources.account,
        "partition": resources.partition,
        "qos": resources.qos,
        "nodes": resources.nodes,
        "ntasks-per-node": resources.ntasks_per_node if plan.body else plan.tasks_per_node,
        **gpu_options(resources),
        "cpus-per-task": resources.cpus_per_task,
        "mem": resources.mem,
        "exclusive": resources.exclusive,
        "time": resources.time,
        "exclude": resources.exclude,
        "nodelist": resources.nodelist,
        "reservation": resources.reservation,
        "dependency": _dependency(plan),
        # Some sites cancel a job once the one before it has failed. This one waits for that job's next attempt.
        "kill-on-invalid-dep": "no" if plan.after else None,
        "array": resources.array,
        "mail-user": resources.mail_user,
        "mail-type": mail_type,
        "output": resources.output or f"clusterq-{job}.log",
        "error": error_log,
        "open-mode": open_mode,
        "requeue": requeue.enabled or requeue.on_hang == "requeue",
        "no-requeue": requeue.enabled is False and requeue.on_hang != "requeue",
        "signal": signal,
    }
    extra = resources.directives
    if options.get("gres"):
        # Of several --gres, sbatch keeps only the last.
        others = [word.removeprefix("--gres=") for word in extra if word.startswith("--gres=")]
        options["gres"] = ",".join([str(options["gres"]), *others])
        extra = [word for word in extra if not word.startswith("--gres=")]
    words = []
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value:
            words.append(f"--{name}={value}")
    return [f"#SBATCH {_quoted(word)}" for word in words + extra]


def _dependency(plan: Plan) -> str:
    terms = [plan.resources.dependency]
    terms += [f"afterok:{job}" for job in plan.after if re.fullmatch(r"\d+(_\d+)?", job)]
    return ",".join(filter(None, terms))


def gpu_options(resources: Resources) -> dict[str, str | None]:
    constraint, count, gpu_type = resources.constraint, resources.gpus_per_node, resources.gpu_type
    typed_count = f"{gpu_type}:{count}" if gpu_type else str(count)
    if not count or resources.gpu_request == "none":
        return {"constraint": constraint}
    if resources.gpu_request == "gpus-per-node":
        return {"gpus-per-node": typed_count, "constraint": constraint}
    if resources.gpu_request == "gres":
        return {"gres": f"gpu:{typed_count}", "constraint": constraint}
    if constraint and gpu_type:
        constraint = f"({constraint})&{gpu_type}" if "|" in constraint else f"{constraint}&{gpu_type}"
    return {"gres": f"gpu:{count}", "constraint": constraint or gpu_type}


def _quoted(option: str) -> str:
    """Quote by sbatch's rules, not the shell's: nothing is expanded, and a bare # ends the line."""
    match = re.fullmatch(r"(--[\w-]+=|-\w)(.*[\s#'\"\\].*)", option)
    if not match:
        return option
    escaped = match[2].replace("\\", "\\\\").replace('"', '\\"')
    return f'{match[1]}"{escaped}"'
