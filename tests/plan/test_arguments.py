"""Changing one argument of a program."""

import shlex

import pytest

from clusterq.base.errors import BadInput
from clusterq.plan.arguments import ArgumentChanges
from clusterq.services.arguments import take_changes, with_changes


def changed(command, typed="", named=(), dropped=()):
    changes = ArgumentChanges(shlex.split(typed), named, dropped)
    values, notes = with_changes({"command": shlex.split(command)}, changes)
    return values["command"], " ".join(f"{note.message} {note.fix}".strip() for note in notes)


@pytest.mark.parametrize("typed", ["--lr 1e-4", "--lr=1e-4", "lr=1e-4"])
@pytest.mark.parametrize("form", ["--lr {}", "--lr={}", "lr={}", "+lr={}", "-lr {}"])
def test_an_argument_keeps_its_place_and_form(form, typed):
    command = f"train.py --lr-decay 1 {form} --amp"
    wanted = shlex.split(command.format("1e-4"))
    words, said = changed(command.format("3e-4"), typed)
    assert words == changed(command.format("3e-4"), named=[typed])[0] == wanted
    assert f"Changed {form.format('3e-4')} to {form.format('1e-4')}." in said


@pytest.mark.parametrize(
    ("before", "typed", "after"),
    [
        ("t.py --lr 1", "--amp --seed 2", "t.py --lr 1 --amp --seed 2"),
        ("t.py --amp --lr 1", "--amp", "t.py --amp --lr 1"),
        ("t.py --amp data", "--no-amp", "t.py --no-amp data"),
        ("t.py --batch_size 8", "--batch-size 16", "t.py --batch_size 16"),
        ("t.py --shift -1e-3 --n 2", "--shift -0.5", "t.py --shift -0.5 --n 2"),
        ("t.py --shift 1", "--shift -1e-3", "t.py --shift=-1e-3"),
        ("t.py --tag a --n 1 --tag b", "--tag c", "t.py --tag c --n 1"),
        ("t.py --tag a --n 1", "--tag b --tag c", "t.py --tag b --tag c --n 1"),
        ("t.py --betas 0.9 0.99 data", "--betas 0.8", "t.py --betas 0.8 data"),
        ("t.py --betas 0.9 0.99 data", "--betas 0.8 0.9", "t.py --betas 0.8 0.9 data"),
        ("t.py --files a b --n 1", "--files c d e", "t.py --files c d e --n 1"),
        ("t.py --model gpt2 data", "--model opt", "t.py --model opt data"),
        ("t.py --config a.yaml seed=1", "seed=2 lr=3", "t.py --config a.yaml seed=2 lr=3"),
        ("t.py --set a=1 --set b=2", "--set b=3", "t.py --set a=1 --set b=3"),
        ("t.py --set a=1 --set b=2", "--set c=3", "t.py --set a=1 --set b=2 --set c=3"),
        ("python -X dev t.py -X 1", "-X 2", "python -X dev t.py -X 2"),
        ("python -m pkg --n 1", "-n 2 -m 3", "python -m pkg --n 2 -m 3"),
        ("uv run -- t.py --n 1 -- rest", "--k 2", "uv run -- t.py --n 1 --k 2 -- rest"),
        ("t.py --note x", "--note 'a b; $c'", "t.py --note 'a b; $c'"),
        ("conda run -n env python t.py", "-n 2", "conda run -n env python t.py -n 2"),
        ("env N=1 python -u t.py", "N=2 -u 3", "env N=2 python -u t.py -u 3"),
        ("train --config a.py --n 1", "--config b.py", "train --config b.py --n 1"),
        ("uv run --frozen t.py -n 1", "-n 2", "uv run --frozen t.py -n 2"),
        ("bash -c 'TAG=a t.py'", "'TAG=b c'", """bash -c "TAG='b c' t.py" """),
        ("t.py --note x", "--note=", "t.py --note ''"),
        (
            """bash -c 'cd "$D" && t.py --lr 1 2>&1 | tee l # --lr 0'""",
            "--lr 'a b'",
            """bash -c 'cd "$D" && t.py --lr '"'a b'"' 2>&1 | tee l # --lr 0'""",
        ),
    ],
)
def test_a_change(before, typed, after):
    assert changed(before, typed)[0] == shlex.split(after)


@pytest.mark.parametrize(
    ("before", "named", "after"),
    [
        ("t.py --n 1", "seed=3", "t.py --n 1 --seed 3"),
        ("t.py n=1", "seed=3", "t.py n=1 seed=3"),
        ("t.py --n 1", "amp", "t.py --n 1 --amp"),
        ("t.py --n 1", "note=a b", "t.py --n 1 --note 'a b'"),
    ],
)
def test_a_new_name_takes_the_form_of_the_others(before, named, after):
    assert changed(before, named=[named])[0] == shlex.split(after)


@pytest.mark.parametrize(
    ("dropped", "after"),
    [
        ("lr", "t.py --amp data --tag a --tag b k=1"),
        ("--tag", "t.py --lr -1 --amp data k=1"),
        ("amp=", "t.py --lr -1 data --tag a --tag b k=1"),
        ("k", "t.py --lr -1 --amp data --tag a --tag b"),
        ("data", "t.py --lr -1 --amp --tag a --tag b k=1"),
    ],
)
def test_a_removal(dropped, after):
    words, said = changed("t.py --lr -1 --amp data --tag a --tag b k=1", dropped=[dropped])
    assert words == shlex.split(after)
    assert "Removed" in said


def test_doubts_are_told_and_the_impossible_is_refused():
    assert "Added --epoch 2. Did you mean --epochs?" in changed("t.py --epochs 1", "--epoch 2")[1]
    assert "Did you mean optim.lr?" in changed("t.py optim.lr=1", "lr=2")[1]
    token = "hf_" + "a1B2" * 9
    assert token not in changed("t.py --token x", f"--token {token}")[1]
    for command, changes, said in [
        ("t.py --epochs 1", {"dropped": ["epoch"]}, "Did you mean --epochs"),
        ("t.py --lr 1", {"typed": "--lr 2", "dropped": ["lr"]}, "Two changes"),
        ("t.py --lr=1", {"typed": "--lr"}, "has no value"),
        ("t.py --lr 1", {"typed": "lr=2 stray"}, "belongs to no argument"),
        ("bash -c 't.py; ls'", {"typed": "--lr 2"}, "where to add"),
        ("bash -c 'mkdir -p out; t.py -p 1'", {"typed": "-p 2"}, "several values"),
    ]:
        with pytest.raises(BadInput, match=said):
            changed(command, **changes)
    with pytest.raises(BadInput, match="no command of yours"):
        with_changes({"quantize": {"model": "a/b"}}, ArgumentChanges(["--lr=1"]))


def test_a_body_changes_in_each_of_its_commands():
    body = "srun a.py \\\n  --lr 1\nsrun b.py --lr=$LR\n"
    values, _ = with_changes({"body": body}, ArgumentChanges(named=["lr=2"]))
    assert values["body"] == "srun a.py \\\n  --lr 2\nsrun b.py --lr=2\n"


@pytest.mark.parametrize("command", [["-m", "train"], ["train.py", "--lr", "1"], ["env", "A=1", "ls"]])
def test_a_whole_command_stays_one(command):
    flags = {"command": command}
    assert not take_changes(flags, None, None)
    assert flags == {"command": command}
