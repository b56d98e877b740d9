"""What a comparison shows as the difference between runs."""

import pytest

from clusterq.runs.amendments import Amendment, record_amendment
from clusterq.services.compare import arguments
from support.compared import compared, ended_run, sweep_runs


def params_of(*plans):
    plans = [plan if isinstance(plan, dict) else {"command": plan} for plan in plans]
    return [run.params for run in compared(*(ended_run(*pair) for pair in enumerate(plans, 1))).runs]


def test_every_spelling_of_an_argument_is_one_column():
    assert params_of(
        ["train.py", "--lr", "1e-4", "--batch-size", "8", "--amp"],
        ["python", "-u", "train.py", "--batch_size=8", "--lr=3e-4"],
        ["train.py", "+batch_size=8.0", "lr=-0.1"],
    ) == [{"lr": "1e-4", "amp": "true"}, {"lr": "3e-4"}, {"lr": "-0.1"}]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "-m pkg.train a.yaml -b 4 --shift -1",
            {"program": "pkg.train", "arg1": "a.yaml", "b": "4", "shift": "-1"},
        ),
        ("t.py --dims 1 2 --data a --data b", {"program": "t.py", "dims": "1 2", "data": "a b"}),
        ("t.py --set opt.lr=1 x=a=b", {"program": "t.py", "set": "true", "opt.lr": "1", "x": "a=b"}),
    ],
)
def test_arguments(command, expected):
    assert arguments.of_command(command.split()) == expected


def test_shell_is_read_for_its_variables_and_flags():
    script = "#SBATCH --time=1:00\nLR=1e-4 # it's\nsrun t.py --lr $LR \\\n --wd 0.1; date\necho 'x\nt.py --n 2|tee a"
    assert arguments.of_shell(script) == {"lr": "1e-4", "wd": "0.1", "n": "2"}
    assert arguments.of_shell('B=${1:-4}\nt.py --batch "$B"', ["8", "x"]) == {"batch": "8", "arg2": "x"}
    assert arguments.of_shell('t.py --lr 1 "$@"', ["--lr", "2"]) == {"lr": "2"}
    assert params_of(["bash", "-c", "t.py --wd 1; date"], ["bash", "-c", "t.py --wd 2; date"]) == [
        {"wd": "1"},
        {"wd": "2"},
    ]


def test_a_scripts_directives_are_kept_apart_from_its_programs_flags():
    scripts = [
        "#SBATCH -t 5 -e a.err -N 1\nt.py -e 10\n",
        "#SBATCH --time=9 -e b.err --nodes=1\nt.py -e 20\n",
    ]
    runs = [
        ended_run(number, files={"job.sbatch": script}, workload="script")
        for number, script in enumerate(scripts, 1)
    ]
    assert [run.params for run in compared(*runs).runs] == [
        {"e": "10", "time_limit": "5"},
        {"e": "20", "time_limit": "9"},
    ]


def test_inline_code_is_shown_where_nothing_else_differs():
    assert params_of(["bash", "-c", "echo 1"], ["bash", "-c", "echo 2"])[1] == {"inline_code": "echo 2"}


def test_plan_keys_have_short_names_unless_an_argument_has_taken_one():
    def plan(minutes, image):
        runtime = {"image": image, "env": {"NCCL_DEBUG": image}}
        return {
            "command": ["t.py", "--image", str(minutes)],
            "resources": {"time": f"{minutes}:00"},
            "runtime": runtime,
        }

    assert params_of(plan(5, "a"), plan(6, "b"))[0] == {
        "image": "5",
        "time_limit": "5:00",
        "runtime.image": "a",
        "NCCL_DEBUG": "a",
    }


def test_a_default_is_shown_only_beside_a_value_that_was_given():
    def run(job_id, memory, *defaulted):
        return ended_run(
            job_id, {"command": ["t.py"], "resources": {"mem": memory}}, defaulted=list(defaulted)
        )

    small, large, chosen = run(1, "1G", "resources.mem"), run(2, "2G", "resources.mem"), run(3, "3G")
    assert [run.params for run in compared(small, large).runs] == [{}, {}]
    assert [run.params for run in compared(small, chosen).runs] == [{"mem": "1G"}, {"mem": "3G"}]


def test_secrets_are_hidden_and_short_words_are_not():
    def plan(letter):
        secrets = [f"--hub-token={letter * 20}", "--password", letter, f"--db=pg://me:{letter * 6}@db/x"]
        return {"command": ["t.py", *secrets, f"--sort_key={letter}"], "runtime": {"env": {"MY_KEY": letter}}}

    hidden = dict.fromkeys(["hub_token", "password", "MY_KEY"], "[hidden]")
    assert params_of(plan("a"), plan("b"))[0] == hidden | {"db": "pg://[hidden]@db/x", "sort_key": "a"}


def test_a_sweep_shows_its_parameters_and_what_an_edit_or_a_rerun_changed():
    runs = sweep_runs()[:3]
    assert [run.params for run in compared(*runs).runs] == [run.params for run in runs]

    record_amendment(runs[0], Amendment("edit", {"resources.qos": "high"}))
    first = runs[2]
    plan = {"command": ["train.py", "--lr", "3e-4", "--seed", "1", "--out=runs/3e-4-1", "--batch=4"]}
    rerun = ended_run(300, plan, gpus=8, group=first.group, position=first.position, params=first.params)
    found = compared(runs[0], runs[1], rerun, first_attempts={rerun.folder: first})
    assert [run.params for run in found.runs] == [
        {"lr": "1e-4", "seed": "1", "qos": "high"},
        {"lr": "1e-4", "seed": "2"},
        {"lr": "3e-4", "seed": "1", "batch": "4"},
    ]


def test_a_sweeps_parameter_and_another_runs_flag_are_one_column():
    baseline = ended_run(1, {"command": ["train.py", "--lr=0.5", "--seed", "1"]}, gpus=8)
    found = compared(baseline, sweep_runs()[0])
    assert [run.params for run in found.runs] == [
        {"lr": "0.5", "seed": "1"},
        {"lr": "1e-4", "seed": "1", "out": "runs/1e-4-1"},
    ]
