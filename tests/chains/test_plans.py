"""Taking a plan with stages apart, and checking it, without a cluster."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from clusterq.base.errors import BadInput
from clusterq.base.findings import errors_in
from clusterq.plan.flag_values import flags_as_values
from clusterq.plan.outputs import moved, with_output_followed, with_own_output
from clusterq.plan.stages import split_stages
from clusterq.plan.template_catalogue import read_template
from clusterq.services.chains.stages import check_chain
from clusterq.services.planning import Planner
from support.cluster import clusterq
from support.plans import shellcheck

TRUE = 'command = ["true"]'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(text, **flags):
    values = tomllib.loads(text) if isinstance(text, str) else text
    return check_chain(Planner(), values, flags_as_values(flags).for_every_workload, "day", needs_slurm=False)


def plans(chain):
    return {item.stage.name: item.checked.draft.plan for item in chain.stages}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"[stage.a]\n{TRUE}", "Did you mean stages?"),
        ("stages = 3", "not tables"),
        ("[stages]", "has 0 stages"),
        ("[stages]\ntime = 3", "stages.time is no stage"),
        (f'[stages."a b"]\n{TRUE}', "cannot be a stage's name"),
        (f'[[stages]]\nname = "a"\n{TRUE}\n[[stages]]\nname = "a"\n{TRUE}', "Two stages are named a"),
        ("[stages.a]\ncomand = ['true']", "Did you mean command?"),
        (f"[stages.a]\n{TRUE}\nresources.tme = 3", "Stage a has an unknown key, resources.tme"),
        (f"[stages.a]\n{TRUE}\noutput = 'x'", "Did you mean output_path?"),
        (f"output_path = 'x'\n[stages.a]\n{TRUE}", "cannot share"),
        (f"sweep.lr = [1]\n[stages.a]\n{TRUE}", "A sweep is of one stage"),
        (f"[stages.train]\n{TRUE}\n[stages.b]\n{TRUE}\nafter = 'trian'", "Did you mean train?"),
        (f"[stages.a]\n{TRUE}\nafter = [true]", "must be names of stages"),
        (f"[stages.a]\n{TRUE}\nafter = 'a'", "a waits for a"),
        (
            f"[stages.a]\n{TRUE}\nafter = 'c'\n[stages.b]\n{TRUE}\n[stages.c]\n{TRUE}",
            "c waits for b waits for a",
        ),
        (f"[stages.a]\n{TRUE}\n[stages.b]\ncommand = ['cat', '{{a.ouptut}}']", "Write {a.output}"),
        (f"[stages.a]\n{TRUE}\n[stages.b]\ncommand = ['cat', '{{z.output}}']", "there is no stage z"),
        (f"[stages.a]\n{TRUE}\n[stages.b]\ncommand = ['cat', '{{a.output}}']", "does not say what it writes"),
        ("[stages.a]\ncommand = ['cat', '{a.output}']", "Write {output}"),
    ],
)
def test_a_wrong_plan_is_refused_with_its_fix(text, words):
    with pytest.raises(BadInput) as refusal:
        checked(text)
    assert words in str(refusal.value)


def test_stages_are_ordered_by_what_they_wait_for():
    text = f"""
    after = 12
    [stages.report]
    after = []
    command = ["cat", "{{train.output}}"]
    [stages.train]
    after = []
    {TRUE}
    [stages.other]
    after = [34]
    command = ["python", "-c", "print(f'{{args.output}}', '${{train.output}}')"]
    """
    stages = split_stages(tomllib.loads(text))
    assert [(stage.name, stage.after, stage.values.get("after")) for stage in stages] == [
        ("train", [], ["12"]), ("report", ["train"], None), ("other", [], ["34", "12"]),
    ]  # fmt: skip


def test_shared_keys_and_flags_reach_the_stages_that_they_suit():
    template = read_template("train-quantize-evaluate") | {"name": "llama", "resources": {"time": "2:00:00"}}
    flags = {"command": ["true", "{output}"], "quantize.device": "cpu", "quantize.recipe": "w4a16"}
    chain = checked(template, **flags, set=["tasks=sums", "quantize.time=30", "stages.train.nodes=2"])
    train, quantize, evaluate = plans(chain).values()
    assert [plan.resources.time for plan in (train, quantize, evaluate)] == ["2:00:00", "30", "2:00:00"]
    assert (train.name, train.resources.nodes, evaluate.resources.nodes) == ("llama-train", 2, 1)
    assert train.command[1] == quantize.quantize.model == f"{Path.cwd()}/llama-train"
    assert evaluate.evaluate.model == quantize.quantize.export_dir == f"{Path.cwd()}/llama-quantize"
    assert (evaluate.evaluate.device, evaluate.evaluate.tasks) == ("cpu", ["sums"])
    assert not errors_in(chain.findings)
    assert not list(Path().iterdir())
    for item in chain.stages:
        shellcheck(item.checked.draft.script)

    with pytest.raises(BadInput, match="would not use the output of stage train"):
        checked(template, **{"quantize.model": "org/model"})


def quantization(train, quantize):
    chain = checked(f"[stages.train]\n{train}\n[stages.quantize]\n{quantize}\nquantize.recipe = 'w4a16'")
    item = chain.stages[1].checked
    return item.draft, [finding for finding in item.findings if finding.rule != "slurm"]


def test_only_what_an_earlier_stage_may_write_is_left_unchecked():
    says_where = "command = ['true', '{output}']"
    model = "quantize.model = '{train.output}/final'"
    _, findings = quantization(says_where, f"{model}\nquantize.dataset = './typo.jsonl'")
    assert "typo.jsonl does not exist" in errors_in(findings)[0].message

    # A stage that does not say may write anywhere, and a name that it writes to is no hub id.
    draft, findings = quantization(
        "command = ['true', '--output_dir', 'out']",
        "quantize.model = 'out/final'\nquantize.dataset = './made.jsonl'",
    )
    assert draft.links.awaited == [f"{Path.cwd()}/out/final", f"{Path.cwd()}/made.jsonl"]
    assert [finding.severity for finding in findings if finding.rule == "after"] == ["note", "warning"]
    assert not errors_in(findings)

    # What is there may be half written.
    Path("half").mkdir()
    _, findings = quantization(TRUE, "quantize.model = 'half'\nquantize.dataset = 'builtin'")
    assert [finding.severity for finding in findings if finding.rule == "model"] == ["warning"]


@pytest.mark.parametrize(
    "use",
    [
        f"{TRUE}\nruntime.image = 'nvcr.io#nvidia/pytorch:26.02-py3'\nruntime.mounts = ['{{a.output}}:/data']",
        f"{TRUE}\nlaunch.launcher = 'accelerate'\nlaunch.launcher_flags = ['--config_file={{a.output}}/c.yaml']",
    ],
)
def test_a_mount_or_a_config_that_an_earlier_stage_makes_is_not_refused(use):
    chain = checked(f"[stages.a]\ncommand = ['true', '{{output}}']\n[stages.b]\n{use}")
    assert [finding.severity for finding in chain.findings if "day-a" in finding.message] == ["warning"]


def test_two_stages_do_not_write_to_one_place():
    stage = f"{TRUE}\noutput_path = 'same'\n"
    assert not errors_in(checked(f"[stages.a]\n{stage}[stages.b]\n{stage}").findings)
    (error,) = errors_in(checked(f"[stages.a]\n{stage}[stages.b]\n{stage}after = []").findings)
    assert error.message == f"Stage b: Stage a writes to {Path.cwd()}/same too."


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["--in=/w/out/a", "out"], ["--in=/w/n w/a", "/w/n w"]),
        (["/w/out-2", "/x/w/out", "outer"], ["/w/out-2", "/x/w/out", "outer"]),
        (["bash", "-c", "cat /w/out/a /w/output"], ["bash", "-c", "cat '/w/n w'/a /w/output"]),
        (["bash", "-e", "-c", 'cat "/w/out/a" /w/out'], ["bash", "-e", "-c", 'cat "/w/n w/a" \'/w/n w\'']),
        (["python", "-c", "open('/w/out/a')"], ["python", "-c", "open('/w/n w/a')"]),
    ],
)  # fmt: skip
def test_a_path_moves_whole_or_not_at_all(before, after):
    assert moved({"command": before, "launch": {"workdir": "/w"}}, "/w/out", "/w/n w")["command"] == after


def test_a_shell_gets_an_output_as_one_word_in_any_quotes():
    code = """printf '%s\\n' {output} "{output}" '{output}'"""
    filled = with_own_output({"command": ["bash", "-e", "-c", code]}, "/my runs/it's $1")
    assert subprocess.check_output(filled["command"], text=True) == "/my runs/it's $1\n" * 3
    again = moved(filled, "/my runs/it's $1", "/my runs/it's $1-2")
    assert subprocess.check_output(again["command"], text=True) == "/my runs/it's $1-2\n" * 3


@pytest.mark.parametrize(
    ("change", "output", "argument"),
    [
        ({"output_path": "new"}, "new", "--out=/w/new/last"),
        ({"output_path": "old/2", "command": ["t", "--out=old/2/last"]}, "old/2", "--out=old/2/last"),
        ({"command": ["t", "--out=new/last"]}, "/w/new", "--out=new/last"),
        ({"command": ["t", "--out={output}"]}, "/w/old", "--out={output}"),
    ],
)
def test_a_rerun_keeps_its_command_and_its_output_together(change, output, argument):
    before = {"command": ["t", "--out=/w/old/last"], "output_path": "/w/old", "launch": {"workdir": "/w"}}
    values = with_output_followed(before | change, before)
    assert (values["output_path"], values["command"][1]) == (output, argument)


def test_check_gives_a_plan_the_gpus_that_it_is_asked_about():
    Path("plan.toml").write_text(TRUE)
    assert "2 nodes x 8 GPUs" in clusterq("check", "plan.toml", "--no-cluster", "--gpus=16").stdout
