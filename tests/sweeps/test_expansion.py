"""From what is typed to each run's plan, without Slurm."""

import itertools
import math
import random
import shlex
import subprocess
from types import SimpleNamespace

import pytest

from clusterq.base.errors import BadInput
from clusterq.plan.storage import read_values
from clusterq.plan.sweep.expansion import Sweep
from clusterq.plan.sweep.lists import as_flag, from_flags
from clusterq.plan.sweep.outputs import check_outputs, move_apart
from clusterq.runs.tracking import TrackedJob
from clusterq.services.sweeps.batches import within_limit
from clusterq.services.sweeps.limit import turn_for
from clusterq.services.sweeps.membership import Varied
from clusterq.slurm.jobs import Job

AWKWARD = [
    "1e-4", "007", "a b", "it's", 'say "hi"', "a,b", "$HOME", "$(touch x)", "`touch x`", "50%", "%j", "org/name",
    "two\nlines", "back\\slash", "{seed}", "*", "-x", "é", "a;b", "#c", "[1,2]", '{"a":1,"b":2}', "", " ", "1..3",
]  # fmt: skip


def sweep_of(*flags, **values):
    return Sweep.of(values | {"sweep": from_flags(flags)})


def runs_of(*flags, **values):
    return list(sweep_of(*flags, **values).combinations())


def errors_of(*flags, **values):
    return [item.message for item in sweep_of(*flags, **values).findings() if item.severity == "error"]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("1e-4,3E-4,007,1.10", ["1e-4", "3E-4", "007", "1.10"]),
        ("it's,say \"hi\",'q'", ["it's", 'say "hi"', "'q'"]),
        ('"a,b","c",d', ["a,b", "c", "d"]),
        ('"",a', ["", "a"]),
        (r"a\,b,c\d", ["a,b", r"c\d"]),
        ("[0.9,0.99],(1,[2,3])", ["[0.9,0.99]", "(1,[2,3])"]),
        ('{"a":1,"b":2},{}', ['{"a":1,"b":2}', "{}"]),
        (":(,[x,a=b", [":(", "[x", "a=b"]),
        ("1..3,08..10,5..4,a..b", ["1", "2", "3", "08", "09", "10", "5", "4", "a..b"]),
    ],
)
def test_values_keep_their_spelling(typed, values):
    assert from_flags([f"x={typed}"]) == {"x": values}
    assert from_flags([as_flag("x", values)]) == {"x": values}


def test_a_plan_keeps_the_spelling_of_its_numbers(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_text(
        'command = ["p", "{lr}", "{on}", "{seed}"]\n'
        '[sweep]\nlr = [1e-4, 0.10]\non = [true]\nseed = "1..2"\nresources.nodes = 2\n'
    )
    assert Sweep.of(read_values(path)).lists == {
        "lr": ["1e-4", "0.10"],
        "on": ["true"],
        "seed": ["1", "2"],
        "resources.nodes": ["2"],
    }


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["x"], "has no values"),
        (["x="], "has no values"),
        (["x=1,,2"], "empty value"),
        (["x=1,2,"], "empty value"),
        (["x=1,1"], "the value 1 twice"),
        (["x=1", "x=2"], "has x twice"),
        (["=1"], "cannot name"),
        (["a b=1"], "cannot name"),
        (["x=1..99999999999"], "the most is 10,000"),
        ([f"x{number}=1..100" for number in range(9)], "1,000,000,000,000,000,000 runs"),
        (["nodes=1", "resources.nodes=2"], "both set resources.nodes"),
        (["array=1,2"], "no --array"),
        ([f"x=hf_{'aZ' * 17}"], "holds a token"),
    ],
)
def test_a_bad_sweep_is_refused(flags, complaint):
    with pytest.raises(BadInput, match=complaint):
        sweep_of(*flags, command=["p", "{x}"])


def test_only_a_parameters_name_is_filled():
    words = [
        '{"lr":{lr},"a":{"b":1}}',
        "${lr}",
        "{{lr}}",
        "{1..3}",
        "{}",
        "{a,b}",
        "--lr={lr}/{lr}",
        "%q{RANK}",
    ]
    sweep = sweep_of("lr=1", command=["p", *words])
    filled = ['{"lr":1,"a":{"b":1}}', "${lr}", "{lr}", "{1..3}", "{}", "{a,b}", "--lr=1/1", "%q{RANK}"]
    assert next(sweep.combinations()).values["command"] == ["p", *filled]
    assert sweep.findings() == []


def test_a_placeholder_and_a_parameter_need_each_other():
    unknown, unused = errors_of("seed=1,2", command=["train.py", "--seed", "{sed}"])
    assert "{sed}, which names no parameter" in unknown
    assert "seed is used nowhere" in unused
    assert errors_of("x=1", body="train --x {x} --seed {seed}")
    # Code has braces of its own.
    assert not errors_of("x=1", command=["python", "-c", "y = {x}; print(f'{y}')"])
    assert not errors_of("x=1", body="echo {x} | awk '{print}'")


@pytest.mark.parametrize(
    ("flag", "values", "key"),
    [
        ("recipe=a", {"quantize": {"model": "m"}}, "quantize.recipe"),
        ("recipe=a", {"quantize": {"model": "m", "export_dir": "out/{recipe}"}}, "quantize.recipe"),
        ("model=a", {}, "quantize.model"),
        ("model=a", {"quantize": {"model": "org/{model}"}}, None),
        ("model=a", {"evaluate": {"tasks": ["x"]}}, "evaluate.model"),
        ("model=a", {"command": ["p", "{model}"]}, None),
        ("seed=1", {"command": ["p", "{seed}"]}, None),
        ("time=1", {"command": ["p", "--time", "{time}"]}, None),
        ("time=1", {"command": ["p"]}, "resources.time"),
        ("nodes=1", {"command": ["p", "{nodes}"]}, "resources.nodes"),
        ("gpus-per-node=1", {"command": ["p"]}, "resources.gpus_per_node"),
        ("job-name=a", {"command": ["p"]}, "name"),
        ("env.A=1", {"command": ["p"]}, "runtime.env.A"),
        ("optim.lr=1", {"command": ["p", "{optim.lr}"]}, None),
    ],
)
def test_which_parameters_set_a_key(flag, values, key):
    sweep = sweep_of(flag, **values)
    assert list(sweep.plan_keys.values()) == ([key] if key else [])
    assert not errors_of(flag, **values)


@pytest.mark.parametrize(
    "code",
    [
        "printf %s. {x}",
        "printf '%s.' '{x}'",
        'printf %s. "{x}"',
        "printf %s. $'{x}'",
        "# it's a comment on {x}\nprintf %s. {x}",
        'printf %s "$(printf %s. "{x}")"',
        "cat <<A > /dev/null\nit's\nA\nprintf %s. {x}",
        "head -c -1 <<A\n{x}.\nA",
        "head -c -1 <<'A'\n{x}.\nA",
    ],
)
def test_a_value_stays_text_in_shell(code, tmp_path):
    for values in ({"body": code}, {"command": ["bash", "-ec", code]}):
        runs = Sweep.of(values | {"sweep": {"x": AWKWARD}}).combinations()
        script = "\nprintf '\\0'\n".join(run.values.get("body") or run.values["command"][2] for run in runs)
        printed = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
        assert printed.split("\0") == [f"{value}." for value in AWKWARD]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(40))
def test_any_sweep_gives_each_combination_once_with_outputs_of_its_own(seed):
    choose = random.Random(seed)
    names = choose.sample(["lr", "seed", "a-b", "opt.beta", "x"], choose.randint(1, 3))
    lists = {name: choose.sample(AWKWARD, choose.randint(1, 5)) for name in names}
    glue = ["", "--k=", "/", '{"k":', "${HOME}", " "]
    words = [[(choose.choice(glue), name) for name in choose.sample(names, len(names))] for _ in range(3)]
    command = ["p", *("".join(f"{text}{{{name}}}" for text, name in word) for word in words), "out/{run}"]
    log = choose.choice(["train.log", "%x.log", "%A.log", f"logs/{{{names[0]}}}.out"])

    sweep = Sweep.of({"command": command, "resources": {"output": log}, "sweep": lists})
    runs, _ = move_apart(list(sweep.combinations()))

    assert sweep.size == math.prod(map(len, lists.values()))
    assert [tuple(run.params.values()) for run in runs] == list(itertools.product(*lists.values()))
    for run in runs:
        expected = ["".join(text + run.params[name] for text, name in word) for word in words]
        assert run.values["command"] == ["p", *expected, f"out/{run.label}"]
        assert not set(run.label) & set("/ \n$%='\"\\")
    assert len({run.label.lower() for run in runs}) == len(runs)
    logs = [run.values["resources"]["output"] for run in runs]
    assert len(set(logs)) == len(runs) or all("%j" in pattern.replace("%%", "") for pattern in logs)
    assert sweep.template["command"] == command


def test_an_export_folder_gets_a_folder_for_each_run():
    runs, notes = move_apart(runs_of("recipe=a,b", quantize={"model": "m", "export_dir": "out/"}))
    assert [run.values["quantize"]["export_dir"] for run in runs] == ["out/recipe-a", "out/recipe-b"]
    assert "out/recipe-a" in notes[0].message


def shared_outputs(**values):
    return [(item.severity, item.message) for item in check_outputs(runs_of("lr=1,2", "seed=1,2", **values))]


@pytest.fixture
def earlier_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    (tmp_path / "old").mkdir()
    (tmp_path / "old.ckpt").touch()
    files = {
        "a.yaml": "trainer:\n  output_dir: out/a\n",
        "lr-1.json": '{"save_path": "same"}',
        "lr-2.json": '{"save_path": "same"}',
        "b.toml": 'out = "x.csv"',
        "none.yaml": "output: softmax\nlog_file: ${now}.log\ncheckpoint_dir: base\nsave_dir: ???\nloop: &a {b: *a}",
        "broken.yaml": "output_dir: [",
        "results.json": "[]",
        "over-1.yaml": "trainer: {output_dir: out/1}",
        "over-2.yaml": "trainer: {output_dir: out/2}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train.py --output_dir out", "--output_dir out"),
        ("train.py --output-dir=out/{lr}", "--output-dir out/1"),
        ("train.py 'trainer.default_root_dir=my out'", "trainer.default_root_dir my out"),
        ("train.py hydra.run.dir=out", "hydra.run.dir out"),
        ("train.py --out results.json", "--out results.json"),
        ("train.py --output tried", "--output tried"),
        ("train.py -o model.pt", "-o model.pt"),
        ("train.py --outfile a", "--outfile a"),
        ("train.py --metrics-file m.json", "--metrics-file m.json"),
        ("train.py --log-dir logs", "--log-dir logs"),
        ("train.py --checkpoint-dir old", "--checkpoint-dir old"),
        ("eval.py --checkpoint-dir new", "--checkpoint-dir new"),
        ("train.py --output_dir out --run_name {run}", "--output_dir out"),
        ("bash -c 'train {lr} > train.txt 2>&1'", "> train.txt"),
        ("bash -c 'train {lr} | tee train.txt'", "tee train.txt"),
        ("""bash -c 'train --out "$SCRATCH/x"'""", "--out $SCRATCH/x"),
        ("bash -c 'D=out; train --save $D/last.pt'", "--save $D/last.pt"),
        ("bash -c 'cd {run}; train --out ../x'", "--out ../x"),
        ("train.py --config a.yaml", "trainer.output_dir out/a in a.yaml"),
        ("train.py --seed {seed} --config=lr-{lr}.json", "save_path same in lr-1.json"),
        ("train.py b.toml", "out x.csv in b.toml"),
        ("train.py data results/model.pt", "the argument results/model.pt"),
        ("train.py --dest ./outputs/x", "--dest ./outputs/x"),
    ],
)
def test_an_output_that_runs_share_is_refused(earlier_checkpoints, line, named):
    ((severity, message),) = shared_outputs(command=shlex.split(line))
    assert severity == "error"
    assert f"both have {named}, and" in message


@pytest.mark.parametrize(
    "code",
    [
        "train.py --output_dir out/{lr}-{seed} --out {run}.json",
        "train.py --save --data in --save true -o /dev/null --out - --output json",
        "set -o pipefail; train.py -o adam --save best; ssh -o UserKnownHostsFile=a/b node",
        "train.py --log-dir logs --name {run}",
        "train.py --ckpt_path old.ckpt",
        "train.py a.yaml trainer.output_dir=out/{run}",
        "train.py a.yaml --output_dir $CLUSTERQ_RUN_DIR",
        "train.py a.yaml --opts trainer.output_dir mine/{lr}/{seed}",
        "train.py a.yaml --set=trainer.output_dir=mine/{lr}/{seed}",
        "train.py a.yaml --dest out/{lr}/{seed}",
        "train.py a.yaml --tag {run}",
        "train.py a.yaml --id $SLURM_JOB_ID",
        "train.py --init checkpoints/base.pt --data=outputs/tokens",
        "train.py /ckpts/only-on-the-nodes",
        "train.py none.yaml broken.yaml results.json org/model results/{run} >> results.csv",
        "python eval.py --checkpoint-dir old",
        "OUT=out; train.py --out $OUT/{run}",
        "OUT=out/$SLURM_JOB_ID; train.py --out $OUT > $CLUSTERQ_RUN_DIR/x.txt",
        "cd out/{run} && train.py --output_dir . > log.txt",
        "train.py >> all.csv 2>> all.err | tee -a all.txt >&2",
        "(( a > b )) # --out x.json",
        "python - <<'END'\nif a > b.c: out='x.json'\nEND",
    ],
)
def test_what_is_no_shared_output_is_let_through(earlier_checkpoints, code):
    assert shared_outputs(body=code) == []


def test_a_later_settings_file_may_keep_the_runs_apart(earlier_checkpoints):
    assert not list(check_outputs(runs_of("n=1,2", body="train.py a.yaml over-{n}.yaml")))


def test_a_path_that_is_yet_to_come_or_lies_on_the_nodes_may_be_an_input(earlier_checkpoints):
    command = ["p", "checkpoints/last.pt"]
    assert shared_outputs(command=command)
    assert not shared_outputs(command=command, resources={"dependency": "afterok:7"})
    assert not shared_outputs(command=command, launch={"workdir": "/only/on/the/nodes"})


def test_the_plans_own_keys_name_outputs_too(earlier_checkpoints):
    assert shared_outputs(command=["p"], runtime={"env": {"OUTPUT_DIR": "out"}})
    assert shared_outputs(command=["p"], output_path="out")
    assert not shared_outputs(command=["p", "--out", "out/{run}"], output_path="out")
    assert not shared_outputs(command=["p", "--out", "x.json"], launch={"workdir": "{run}"})
    assert not shared_outputs(command=["p", "--checkpoint-dir", "new"], after=["train"])


def test_the_fix_holds_where_a_parameter_is_named_run():
    runs = runs_of("x=1,2", "run=a,b", command=["p", "{x}", "--out", "o/{run}"])
    assert next(check_outputs(runs)).fix.startswith("Write o/a/{x}-{run}, which gives o/a/1-a.")


def test_a_fixed_rendezvous_port_is_refused():
    runs = runs_of("x=1,2", command=["p", "{x}"], runtime={"env": {"MASTER_PORT": "29500"}})
    assert "MASTER_PORT 29500" in next(check_outputs(runs)).message


@pytest.mark.parametrize("seed", range(40))
def test_no_order_of_events_runs_more_than_the_limit(seed):
    choose = random.Random(seed)
    arrays = [list(range(choose.randint(1, 9))) for _ in range(choose.randint(1, 12))]
    limit = choose.randint(1, 10)
    batches = within_limit(arrays, limit)
    left, most = set(range(len(batches))), 0
    while left:
        may_run = [batches[index] for index in left if left.isdisjoint(batches[index].after)]
        most = max(most, sum(min(batch.throttle or math.inf, len(batch.runs)) for batch in may_run))
        # Any of them may end next, or be cancelled while it waits.
        left.remove(choose.choice(sorted(left)))
    assert most == min(limit, sum(map(len, arrays)))


@pytest.mark.parametrize("seed", range(40))
def test_no_order_of_reruns_and_cancels_exceeds_the_limit(seed):
    choose = random.Random(seed)
    limit, queue, turns = choose.randint(1, 6), {}, {}
    for job_id in map(str, range(1, 30)):
        size = choose.choice([1, 1, 1, 2, 7])
        turns[job_id] = turn_for(size, limit, [task for tasks in queue.values() for task in tasks])
        job = Job(f"{job_id}_0", job_id, "train", "me", "gpu", "PENDING")
        queue[job_id] = [TrackedJob(job, SimpleNamespace(folder=None), "squeue")] * size
        if choose.random() < 0.6:
            del queue[choose.choice(list(queue))]
        may_run = [other for other in queue if queue.keys().isdisjoint(turns[other].behind)]
        assert sum(min(turns[other].places, len(queue[other])) for other in may_run) <= limit
        assert may_run or not queue


@pytest.mark.parametrize(
    ("changed", "overridden"),
    [
        ("p --lr 1 seed=2 --n 5 --out o/1", None),
        ("p --lr 1 seed=2 --n 1 --out elsewhere", None),
        ("p --lr 10 seed=2 --n 1 --out o/1", "lr"),
        ("p --lr 1 seed=3 --n 2 --out o/1", "seed"),
    ],
)
def test_a_rerun_overrides_a_parameter_only_where_it_is_set(changed, overridden):
    varied = Varied({}, {"command": " p --lr {lr} seed={seed} --n 1 --out o/{lr} "})
    before = {"command": "p --lr 1 seed=2 --n 1 --out o/1".split()}
    assert varied.overridden({"lr": "1", "seed": "2"}, before, {"command": changed.split()}) == overridden
