import subprocess
import time
import tomllib
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, assume, example, given, settings
from hypothesis import strategies as st

from clusterq.base.errors import BadInput
from clusterq.plan.merge import nest
from clusterq.plan.model import Plan
from clusterq.plan.profile import Profile
from clusterq.plan.script.directives import directive_lines
from clusterq.plan.storage import to_toml
from clusterq.plan.template_catalogue import read_template
from clusterq.sbatch.script import Script
from clusterq.sbatch.source import parse_source
from clusterq.workloads.draft import make_draft
from sbatch.samples import HEADER, SAMPLES, alarms, findings, imported
from support.plans import ONE_JOB_TEMPLATES, cluster

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)

PIECES = [
    *"\"'`\\$(){}[]<>|&;#=~* \t\n\r\U000f0000\u00e9",
    *("<<E\n", "\nE\n", "$(", "${", "$((", "if ", "; then ", "; fi", "f() { ", "eval ", "export ", "\\\n"),
    *(
        "srun ",
        "bash -c ",
        "torchrun ",
        " --nnodes ",
        "\n#SBATCH ",
        "A=",
        "$A",
        "$SLURM_PROCID",
        "exit",
        "''",
    ),
]
SAMPLE_TEXTS = [path.read_text() for path in sorted(SAMPLES.iterdir())]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


@st.composite
def damaged_scripts(draw):
    text = draw(st.sampled_from([HEADER, *SAMPLE_TEXTS]))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(noise) + text[start + draw(st.integers(0, 20)) :]
    return text.replace("\0", "").encode()


@seeded
@given(damaged_scripts() | st.binary().map(lambda raw: raw.replace(b"\0", b"")))
def test_no_text_crashes_the_check_or_the_import(raw):
    assert all(found.line >= 1 for found in findings(raw))
    with suppress(BadInput):
        values, _ = imported(raw)
        Plan.model_validate(values)
        assert tomllib.loads(to_toml(values)) == {"format": 1, **values}


@pytest.mark.parametrize(
    "body",
    [
        "A=ab\n" + "A=$A$A\n" * 60,
        "echo " + "$(" * 3000 + ")" * 3000,
        "true && " * 5000 + "true",
        "a|" * 5000,
        "f() { f; f; }\nf",
        "A='eval $A'\neval $A",
        "f0() { srun x; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(25)) + "f25",
    ],
    ids=["doubling", "nesting", "chain", "pipes", "recursion", "eval", "fan-out"],
)
def test_no_text_makes_it_hang(body):
    started = time.process_time()
    assert imported(f"{HEADER}{body}\n")[0]["body"].strip() == body.strip()
    assert time.process_time() - started < 10


def optional(**choices):
    return st.fixed_dictionaries(
        {}, optional={key.replace("__", "."): value for key, value in choices.items()}
    )


words = st.text("ab -=$'\"\\#*{},;\n\t\u00e9%", max_size=8)
workloads = st.one_of(
    st.lists(words, max_size=4).map(lambda rest: {"command": ["python", "a.py", *rest]}),
    st.just({"quantize.model": "org/model", "quantize.eval": False, "quantize.skip_layers": ["*a*", "b"]}),
    st.just({"comm_test.timeout": 30}),
    st.just({"body": "srun ./solver\n"}),
)
runtimes = st.sampled_from(
    [
        {},
        {"runtime.venv": "/envs/a b", "runtime.modules": ["cuda/12", "gcc"]},
        {"runtime.conda": "train", "runtime.packages": ["peft>=0.1"], "runtime.wheels": "/wheels"},
        {
            "runtime.image": "nvcr.io#nvidia/pytorch:25.10-py3",
            "runtime.mounts": ["/d:/e:ro"],
            "runtime.pass_env": ["A"],
        },
        {"runtime.image": "/images/a.sif", "runtime.cache": "/cache", "runtime.offline": True},
    ]
)
launchers = st.sampled_from(
    [{}, {"launch.nproc_per_node": 3}, {"launch.launcher": "srun", "launch.mpi": "pmix"}]
)
extras = optional(
    name=st.sampled_from(["a", "two words", 'it\'s #1 "x"']),
    resources__nodes=st.integers(1, 4),
    resources__gpus_per_node=st.integers(0, 8),
    resources__gpu_type=st.just("h100"),
    resources__gpu_request=st.sampled_from(["gres", "constraint", "none"]),
    resources__time=st.sampled_from(["15", "1-00"]),
    resources__exclusive=st.booleans(),
    resources__array=st.just("0-3%2"),
    resources__mail_user=st.just("me@example.org"),
    resources__directives=st.just(["--nice=5", "--comment=a b"]),
    runtime__env=st.dictionaries(st.sampled_from(["A", "NCCL_DEBUG", "OMP_NUM_THREADS"]), words),
    runtime__setup=st.just("ulimit -n 4096\nexport B=$HOME/b"),
    launch__nsys=st.booleans(),
    launch__separate_stderr=st.booleans(),
    launch__srun_flags=st.just(["--cpu-bind=none"]),
    requeue__enabled=st.booleans(),
    requeue__signal=st.just("TERM"),
)


@seeded
@given(workloads, runtimes, launchers, extras)
def test_a_rendered_script_is_clean_and_imports_as_its_plan(workload, runtime, launcher, extra):
    # A body starts its own containers.
    assume(not ("body" in workload and "runtime.image" in runtime))
    assume("resources.array" not in extra or "body" in workload or "command" in workload)
    draft = make_draft(nest(workload | runtime | launcher | extra), Profile(), cluster())
    assert alarms(draft.script) == []
    values, remarks = imported(draft.script)
    again = make_draft(values, Profile(), cluster()).plan
    assert remarks == ""
    assert sorted(directive_lines(again)) == sorted(directive_lines(draft.plan))
    for workload_key in ("command", "body", "quantize", "comm_test"):
        assert getattr(again, workload_key) == getattr(draft.plan, workload_key)


@pytest.mark.parametrize("name", ONE_JOB_TEMPLATES)
def test_a_template_renders_to_a_script_with_only_its_placeholders_to_mend(name):
    script = make_draft(read_template(name), Profile(), cluster()).script
    assert {rule for rule, _, _ in alarms(script)} <= {"placeholder"}
    assert "body" not in imported(script)[0] or "body" in read_template(name)


def test_an_edit_to_a_rendered_script_is_not_lost():
    script = make_draft({"command": ["true"]}, Profile(), cluster()).script
    values, remarks = imported(f"{script}cp result /archive\n")
    assert "cp result /archive" in values["body"]
    assert "The body is kept" in remarks


def test_an_edit_to_its_directives_goes_into_the_plan():
    plan = {"command": ["true"], "requeue": {"enabled": True}, "resources": {"directives": ["--nice=5"]}}
    script = make_draft(plan, Profile(), cluster()).script
    values, _ = imported(script.replace("#SBATCH --nodes=1", "#SBATCH -N 2\n#SBATCH --comment=new"))
    assert (values["command"], values["resources"]["nodes"]) == (["true"], 2)
    assert values["resources"]["directives"] == ["--nice=5", "--comment=new"]
    assert "body" in imported(script.replace("#SBATCH --requeue\n", ""))[0]


VARIABLES = '$D ${D} $S ${S} "$S" $E "$E" ${D:-x} $1 "${A[@]}" ${A[0]} "a$D/b"'.split()
PIECES = [*VARIABLES, *"a7/-_.:,+@%#é", "--x=", "'q r'", "'$D'", "\\$D", "\\ ", '""']
USES = ["show x{}", 'V={}\nshow "$V"', "export V={}\nshow $V", 'L=(x{})\nshow "${{L[@]}}"']


@seeded
@given(st.lists(st.sampled_from(PIECES), min_size=2, max_size=6), st.sampled_from(USES))
@example(["$D", "/run-", "$S", "-", "$1", ".json"], USES[2])
def test_words_that_are_known_expand_as_in_bash(pieces, use):
    text = f'#!/bin/bash\nD=d; S="s t"; E=; A=(p "q r")\nf() {{\n{use.format("".join(pieces))}\n}}\nf one\n'
    trace = Script(parse_source(text.encode())).trace
    assume(not trace.unknowns and not trace.unclear_line)
    show = """show() { for word; do printf '%s\\0' "$word"; done; }\n"""
    printed = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True, env={}).stdout
    assert [command.arguments for command in trace.commands if command.words] == [printed.split("\0")[:-1]]
