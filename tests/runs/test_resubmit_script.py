"""`resubmit` of a user's own script, whether clusterq or plain sbatch submitted it."""

import json
import shutil
from pathlib import Path

import pytest

from clusterq.runs.script_call import ScriptCall
from clusterq.sbatch.inputs import variables_read
from clusterq.sbatch.submit_line import read_submit_line
from clusterq.services.script_rerun.lost_quotes import check_quotes
from support.cluster import REPOSITORY, clusterq, clusterq_json, job_field, slurm, wait_for_state

SCRIPT = """\
#!/bin/bash
#SBATCH --nodes=1 --time=10 --gres=gpu:h100:1 --output=out-%j.log
echo "first: $SLURM_SUBMIT_DIR $SLURM_GPUS_ON_NODE $(printf '[%s]' "$@")"
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "my work").mkdir()
    path = tmp_path / "my work/train.sbatch"
    path.write_text(SCRIPT)
    return path


def resubmit(job_id, *words):
    result = clusterq("resubmit", "--json", job_id, *words)
    return json.loads(result.stdout) | {"told": " ".join(result.stderr.split())}


def output_of(job, script):
    assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED"
    return (script.parent / f"out-{job['job_id']}.log").read_text().strip()


def test_a_script_runs_again_from_its_folder_whatever_became_of_its_file(sandbox, script, monkeypatch):
    with monkeypatch.context() as there:
        there.chdir(script.parent)
        there.setenv("SBATCH_JOB_NAME", "from the shell")
        first = clusterq_json("submit", script.name, "-t20", "--mem=2G", "--", "a b", "--lr", "1")

    changed = resubmit(first["job_id"], "--gpus-per-node=2", "--", "--lr", "2")
    assert output_of(changed, script) == f"first: {script.parent} 2 [a b][--lr][2]"
    kept = [job_field(changed["job_id"], name) for name in ("Name", "TimeLimit", "MinMemory")]
    assert kept == ["from the shell", "20:00", "2G"]

    script.write_text(SCRIPT.replace("first", "second").replace("--time=10", "--time=30"))
    edited = resubmit(changed["job_id"], "--", "other")
    assert "has been edited since" in edited["told"]
    assert output_of(edited, script) == f"second: {script.parent} 2 [other]"
    assert job_field(edited["job_id"], "TimeLimit") == "30:00"
    same = resubmit(first["job_id"], "--same-code")
    assert output_of(same, script) == f"first: {script.parent} 1 [a b][--lr][1]"

    script.unlink()
    from_copy = resubmit(edited["job_id"])
    assert "is gone" in from_copy["told"]
    assert output_of(from_copy, script).startswith("second")
    assert clusterq("logs", from_copy["job_id"]).stdout.startswith("second")
    assert "unchanged" in clusterq("resubmit", first["job_id"], "--image=x", status=2).stderr


def test_a_job_of_plain_sbatch_is_replaced_with_its_options_and_followers(sandbox, script):
    ahead = slurm("sbatch", "--parsable", "--hold", "--wrap=true")
    options = ["-J", "by hand", "-t15", "-c3", "--mem=3G", f"-dafterok:{ahead}", "-D", script.parent]
    old = slurm("sbatch", "--parsable", *options, "-x", "h100-1", script, "x", "y")
    follower = slurm("sbatch", "--parsable", f"-dafterok:{old}", "--wrap=true")
    slurm("scontrol", "update", f"JobId={old}", "TimeLimit=12")
    # Without accounting, some releases keep no arguments.
    arguments = [] if " x y" in slurm("scontrol", "show", "job", old) else ["--", "x", "y"]
    assert "second copy" in clusterq("resubmit", old, "--dry-run", status=1 if arguments else 0).stderr

    new = resubmit(old, "--replace", "--mem=4G", *arguments)
    names = ("Name", "TimeLimit", "cpus-per-task", "MinMemory")
    assert [job_field(new["job_id"], name) for name in names] == ["by hand", "12:00", "3", "4G"]
    assert "ExcNodeList=h100-1" in slurm("scontrol", "show", "job", new["job_id"])
    assert job_field(old, "State") == "CANCELLED"
    assert job_field(new["job_id"], "Dependency").startswith(f"afterok:{ahead}")
    assert job_field(follower, "Dependency").startswith(f"afterok:{new['job_id']}")
    slurm("scontrol", "release", ahead)
    assert output_of(new, script).endswith("1 [x][y]")


def release_if_held(job):
    """The new job has the old one's --hold only where Slurm keeps the submit line. Elsewhere it may be over by now."""
    if job_field(job["job_id"], "Reason").startswith("JobHeld"):
        slurm("scontrol", "release", job["job_id"])


def test_a_script_is_found_where_sbatch_was_called_and_not_where_it_worked(sandbox, script, tmp_path):
    (tmp_path / "job.sh").write_text(SCRIPT)
    old = slurm("sbatch", "--parsable", "-H", "-D", script.parent, "job.sh", "x")
    (script.parent / "job.sh").write_text("#!/bin/bash\necho another\n")
    arguments = [] if "job.sh x" in slurm("scontrol", "show", "job", old) else ["--", "x"]
    new = resubmit(old, *arguments)
    release_if_held(new)
    assert output_of(new, script) == f"first: {tmp_path} 1 [x]"


def test_arguments_that_lost_their_quotes_are_not_run_split(sandbox, script):
    old = slurm("sbatch", "--parsable", "-H", "-D", script.parent, script, "--name", "my run", "--lr", "1")
    assert clusterq("resubmit", old, status=1)
    assert clusterq("resubmit", old, "--arg", "lr=2", status=1)
    whole = resubmit(old, "--", "--name", "my run", "--lr", "2")
    release_if_held(whole)
    assert output_of(whole, script).endswith("[--name][my run][--lr][2]")
    assert clusterq("resubmit", old, "--dry-run", "--", "--name", "my", "run", "--lr", "1")


@pytest.mark.parametrize(
    ("body", "words", "severities"),
    [
        ("echo $1", "a b", ["error"]),
        ("echo \"it's $1, it's ${2}\" --shift 1", "a b", []),
        ("f() { echo $1; }\nawk '{print $1}'", "a b", []),
        ('run "$@"', "a", []),
        ('run "$@"', "a b", ["warning"]),
        ("echo $1; shift; echo $1", "a b", ["warning"]),
        ('run "$@"', "--betas 0.9 0.99 --amp --model m data.csv k=1 j=2", ["warning"]),
        ('run "$@"', "--name my run", ["error"]),
        ('run "$@"', "note=first try", ["error"]),
        ('run "$@"', "sizes=[1, 2]", ["error"]),
        ("echo $1 $2", "my data", ["error"]),
    ],
)
def test_signs_of_lost_quotes(tmp_path, body, words, severities):
    for name in ("data.csv", "my data"):
        (tmp_path / name).touch()
    found = check_quotes(ScriptCall("job.sh", str(tmp_path), [], words.split()), body.encode())
    assert [finding.severity for finding in found] == severities


def test_a_variable_that_the_job_was_given_is_asked_for_again(sandbox, script):
    body = 'LR=${LR:-1}; OWN=2; for i in 1; do run --lr=$LR "$i $OWN $UNUSED $LD_LIBRARY_PATH"; done\n'
    assert variables_read(body.encode()) == ["LR", "UNUSED"]
    script.write_text(SCRIPT + body)
    job = clusterq_json("submit", script, "--directive=--hold", env={"LR": "0.125"})
    assert "0.125" not in Path(job["run_dir"], "sbatch.json").read_text()
    assert "reads LR, which" in clusterq("resubmit", job["job_id"], status=1).stderr
    assert "lacks" not in clusterq("resubmit", job["job_id"], "--dry-run", env={"LR": "1"}).stderr
    by_hand = slurm("sbatch", "--parsable", "--hold", script)
    assert "reads LR, UNUSED" in clusterq("resubmit", by_hand, "--dry-run", "--force").stderr


def test_a_wrapped_array_runs_again_whole_or_by_task(sandbox, tmp_path):
    old = slurm(
        "sbatch",
        "--parsable",
        "-a",
        "1-3%2",
        "-o",
        "%A-%a.txt",
        "--wrap",
        'echo "task  $SLURM_ARRAY_TASK_ID"',
    )
    assert "--array=1-3%2" in clusterq("resubmit", old, "--dry-run").stderr
    new = resubmit(f"{old}_2")["job_id"]
    wait_for_state(new, "COMPLETED")
    assert [path.read_text() for path in tmp_path.glob(f"{new}-*.txt")] == ["task  2\n"]


def test_why_gives_a_script_a_remedy_that_runs(sandbox, script):
    script.write_text(SCRIPT + "echo MemoryError >&2; exit 1\n")
    job = clusterq_json("submit", script, "--mem=1G", "--", "kept")
    wait_for_state(job["job_id"], "FAILED")
    line = clusterq_json("why", job["job_id"], status=None)["resubmit"]
    assert line == f"clusterq resubmit {job['job_id']} --mem=2G"
    assert "--mem=2G train.sbatch kept" in clusterq(*line.split()[1:], "--dry-run").stderr


def test_a_credential_is_not_stored_and_is_asked_for_again(sandbox, script):
    token = "hf_" + "x1Y" * 12
    job = clusterq_json("submit", script, "--directive=--hold", "--", "--token", token)
    assert token not in Path(job["run_dir"], "sbatch.json").read_text()
    assert "credential" in clusterq("resubmit", job["job_id"], status=1).stderr
    assert token not in resubmit(job["job_id"], "--", "--token", token)["told"]


def test_a_run_without_its_call_asks_for_the_arguments(sandbox, script):
    job = clusterq_json("submit", script, "--directive=--hold", "-N2", "--", "x")
    slurm("scancel", job["job_id"])
    Path(job["run_dir"], "sbatch.json").unlink()
    # As if Slurm had forgotten it.
    record = Path(job["run_dir"], "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"job_id": "999999"}))
    assert "nothing has kept those" in clusterq("resubmit", job["run_dir"], status=1).stderr
    assert "nothing has kept those" in clusterq("resubmit", job["run_dir"], "--arg=lr=1", status=1).stderr
    assert "--nodes=2 train.sbatch y" in clusterq("resubmit", job["run_dir"], "--dry-run", "--", "y").stderr


@pytest.mark.parametrize(
    ("line", "options", "rest"),
    [
        (
            "sbatch -N 2 -t5 --mem=1G a.sh -t 9",
            ["--nodes=2", "--time=5", "--mem=1G"],
            ("a.sh", ("-t", "9"), ""),
        ),
        (
            "/usr/bin/sbatch -J my job -H my dir/a.sh x",
            ["--job-name=my job", "--hold"],
            ("my dir/a.sh", ("x",), ""),
        ),
        ("sbatch --comment=a b --site-flag 3 a.sh", ["--comment=a b", "--site-flag=3"], ("a.sh", (), "")),
        ("sbatch -J x gone.sh 1", ["--job-name=x"], ("gone.sh", ("1",), "")),
        ("sbatch -p gpu --wrap python x.py --lr 1", ["--partition=gpu"], ("", (), "python x.py --lr 1")),
        ("sbatch --wrap=python x.py --time 5", [], ("", (), "")),
    ],
)
def test_a_submit_line_is_read_without_its_quotes(line, options, rest):
    read = read_submit_line(line, lambda path: path in ("a.sh", "my dir/a.sh"))
    assert ([option.word for option in read.options], read[1:]) == (options, rest)


def test_a_stored_call_opens_and_a_damaged_one_is_passed_over(tmp_path):
    shutil.copy(REPOSITORY / "tests/formats/script-call-1/sbatch.json", tmp_path)
    call = ScriptCall.load(tmp_path)
    assert (Path(call.script).name, call.arguments) == ("train.sbatch", ["a b", "--lr", "1"])
    assert "--time=20" in call.options
    whole = (tmp_path / "sbatch.json").read_text()
    stored = json.loads(whole)
    wrong = [stored | {"options": "-t5"}, stored | {"arguments": [1]}, stored | {"folder": None}, []]
    for text in ["", whole[:40], *map(json.dumps, wrong)]:
        (tmp_path / "sbatch.json").write_text(text)
        assert ScriptCall.load(tmp_path) is None
