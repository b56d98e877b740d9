"""What is added, removed or renamed while a job waits, and what reads a file without a hook."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from clusterq.plan.payload import AGENT_PACKAGE, payload_folder
from clusterq.plan.script import agent
from clusterq.plan.storage import plan_values, to_toml
from clusterq.runs.code import hook
from clusterq.runs.code.snapshot import Snapshot
from clusterq.services.chains.stored_plan import store_plan
from support.projects import edit_all, git, repository, write

LOOKS = """\
import colorsys, glob, importlib.util, os, pathlib, pkgutil, shutil, plugins
print(hasattr(colorsys, "rgb_to_hsv"), [bool(importlib.util.find_spec(name)) for name in ("local", "extra")])
print([module.name for module in pkgutil.iter_modules(plugins.__path__)])
print(sorted(glob.glob("conf/**/*.yaml", recursive=True)), glob.glob("conf/*/a.yaml"), sorted(os.listdir(b"prompts")))
print(sorted((str(path), path.read_text()) for path in pathlib.Path("prompts").glob("*.txt")))
print(os.path.exists("conf/local.yaml"), os.path.isdir("conf/model"), os.access("prompts/a.txt", os.R_OK))
print(os.read(os.open("table.json", os.O_RDONLY), 9), open(shutil.copy2("conf/model/a.yaml", "seen")).read())
"""
FILES = {
    "looks.py": LOOKS,
    "plugins/__init__.py": "",
    "plugins/a.py": "",
    "conf/main.yaml": "old",
    "conf/model/a.yaml": "old",
    "prompts/a.txt": "old",
    "prompts/b.txt": "old",
    "table.json": "old",
    ".gitignore": "seen\nmine.yaml\n__pycache__\n",
}
ADDED = (
    "colorsys.py local.py extra/__init__.py plugins/b.py plugins/c/__init__.py conf/local.yaml conf/model/b.yaml "
    "conf/group/a.yaml prompts/c.txt"
)


@pytest.mark.parametrize("change", ["checkout", "rename"])
def test_a_job_finds_the_files_of_the_submit_and_no_others(freeze, project, change):
    repository(project, FILES)
    if change == "checkout":
        write(project, {"conf/mine.yaml": "ignored"})
    plain = subprocess.run(
        [sys.executable, "looks.py"], cwd=project, capture_output=True, text=True, check=True
    )
    job = freeze(project, "python", "looks.py")
    if change == "rename":
        project.rename(project.with_name("elsewhere"))
    else:
        git(project, "rm", "-rq", "conf/model", "prompts/a.txt", "plugins/a.py")
        edit_all(write(project, dict.fromkeys(ADDED.split(), "")))
        write(project, {"conf/mine.yaml": "edited"})
    assert job.run() == plain.stdout.split()
    assert (project / "seen").read_text() == "old"
    assert {"checkout": "local.yaml was added after", "rename": "is gone"}[change] in job.done.stderr


def test_a_folder_is_not_made_again_on_another_disk(freeze, tmp_path):
    job = freeze(repository(tmp_path / "disk/project", {"a.py": ""}), "python", "a.py")
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    (tmp_path / "disk").mkdir()
    job.run(status=1)
    assert not (tmp_path / "disk/project").exists()


def test_what_jobs_add_is_found(freeze, project):
    makes = (
        "for name in ['conf/made.yaml', 'made.py', *(f'sets/{n}.txt' for n in range(300))]: open(name, 'w')"
    )
    lists = "import made, os; print(*sorted(os.listdir('conf')), len(os.listdir('sets')), os.path.exists('sets/x.txt'))"
    repository(project, {"makes.py": makes, "lists.py": lists, "conf/a.yaml": "", "sets/a.txt": ""})
    waiting, dependent = (freeze(project, "python", "lists.py") for _ in range(2))
    own = freeze(project, body="touch conf/own.yaml; python lists.py")
    freeze(project, "python", "makes.py").run()
    write(project, {"conf/unmarked.yaml": "", "sets/x.txt": ""})
    assert waiting.run() == ["a.yaml", "made.yaml", "302", "True"]
    assert "unmarked.yaml" in dependent.run(SLURM_JOB_DEPENDENCY="afterok:6")
    assert own.run()[:3] == ["a.yaml", "made.yaml", "own.yaml"]
    assert len(list(own.folder.parent.glob(".written-*/*"))) == 201


def test_a_tracked_file_that_another_jobs_shell_wrote_is_read_in_place(freeze, project):
    repository(project, {"a.py": "print(open('count.txt').read())", "count.txt": "0"})
    waiting = freeze(project, "python", "a.py")
    freeze(project, body="echo 5 > count.txt").run()
    assert waiting.run() == ["5"]


def test_untracked_data_that_goes_while_the_job_runs_is_gone(freeze, project):
    script = "import os; os.system('rm todo/a'); print(os.path.exists('todo/a'), os.listdir('todo'))"
    write(repository(project, {"a.py": script}), {"todo/a": ""})
    assert freeze(project, "python", "a.py").run() == ["False", "[]"]


def test_a_submit_drops_the_oldest_marks(freeze, project, tmp_path, monkeypatch):
    marks = write(tmp_path / f"runs/.written-{os.getuid()}", dict.fromkeys("012345", ""))
    for mark in marks.iterdir():
        os.utime(mark, (0, int(mark.name)))
    monkeypatch.setattr(hook, "_MOST_MARKS", 4)
    freeze(repository(project, {"a.py": ""}), "python", "a.py")
    assert sorted(mark.name for mark in marks.iterdir()) == ["4", "5"]


READS = """\
name=conf.txt
touch output
cat conf.txt gone.txt 2>&1; sed -n "1p" "$PWD/$name"; sh -c 'head -1 conf.txt'
echo "$(< conf.txt)"; while read -r line; do echo "$line"; done < "$name"; tr a a < gone.txt; cat < /dev/null
. ./vars.cfg; echo "$WORD"
cp conf.txt copy; cat copy
echo own > made.txt; cat made.txt; cat < made.txt
rm removed.txt; cat removed.txt 2> /dev/null || echo removed
"""


@pytest.mark.parametrize("where", ["body", "-c", "bash", "sh"])
def test_a_shell_reads_the_submitted_files(freeze, project, where):
    files = dict.fromkeys(["conf.txt", "gone.txt", "made.txt"], "old\n")
    repository(project, {**files, "removed.txt": "", "vars.cfg": "WORD=old", "run.sh": READS})
    if where == "sh":
        # That form is Bash's own.
        write(project, {"run.sh": READS.replace("$(< ", "$(cat ")})
    command = {"body": [], "-c": ["bash", "-c", READS]}.get(where, [where, "run.sh"])
    job = freeze(project, *command) if command else freeze(project, body=READS)
    edit_all(project)
    (project / "gone.txt").unlink()
    assert job.run() == ["old"] * 9 + ["own", "own", "removed"]
    assert [(project / name).read_text() for name in ("conf.txt", "copy")] == ["new\n", "old\n"]


def test_a_shell_whose_files_have_not_changed_has_its_own_tools(freeze, project):
    repository(project, {"run.sh": "command -v cat; cat < ~/a; cat < 'a b'", "a b": "x", "a": "y\n"})
    assert freeze(project, "bash", "run.sh").run(HOME=str(project)) == [shutil.which("cat"), "y", "x"]


@pytest.mark.parametrize("damage", ["index", "file", "no-room"])
def test_a_shell_never_goes_on_with_live_files(freeze, project, damage):
    repository(project, {"a.txt": "old", "b.txt": ""})
    jobs = [freeze(project, body="cat a.txt"), freeze(project, "cat", "a.txt")]
    edit_all(project)
    for job in jobs:
        if damage == "index":
            index = job.folder / "code/.clusterq/index"
            index.write_bytes(index.read_bytes().replace(b"Ia.txt\0", b""))
        elif damage == "file":
            (job.record.folder / "a.txt").unlink()
        else:
            (job.folder / "started").touch()
        assert job.run(status=1) == []
        assert "clusterq: error: " in job.done.stderr


@pytest.mark.parametrize(
    ("value", "keeps_hook"),
    [("${PYTHONPATH:-src}", False), ("$PYTHONPATH:src", False), ("src${PYTHONPATH:+:$PYTHONPATH}", True)],
)
@pytest.mark.parametrize("shell", ["batch", "task"])
def test_the_agent_leaves_an_empty_python_path_to_a_live_script(freeze, project, value, keeps_hook, shell):
    repository(project, {"run.sh": f'echo "{value}"'})
    job = freeze(project, "bash", "run.sh", launch={"freeze": False})
    # Without the rest of its package, no agent starts.
    copy = shutil.copytree(
        payload_folder(AGENT_PACKAGE) / "shell", job.folder / "payload" / AGENT_PACKAGE / "shell"
    )
    start = f'source "{copy}/batch.sh"' if shell == "batch" else agent.in_task(job.draft.plan)

    def seen(lines, **variables):
        variables |= {"PATH": os.environ["PATH"], "CLUSTERQ_RUN_DIR": str(job.folder)}
        return subprocess.check_output(["bash", "-c", f"{lines}\nbash run.sh"], cwd=project, env=variables)

    assert b"/hook" in seen(start) if keeps_hook else seen(start) == seen("")
    assert b"/hook" in seen(start, PYTHONPATH="own")


SETUP = """\
source profiles/big.sh; . ./activate_env.sh
export PYTHONPATH=lib${PYTHONPATH:+:$PYTHONPATH}
echo $SIZE $NAME; python prepare.py; bash prepare.sh; cat words.txt
"""


@pytest.mark.parametrize("has_body", [False, True])
def test_the_setup_reads_the_submitted_files(freeze, project, has_body):
    files = {
        "profiles/big.sh": "export SIZE=old",
        "activate_env.sh": "NAME=old",
        "prepare.py": "import word",
        "lib/word.py": "print('old')",
        "prepare.sh": "echo old",
        "words.txt": "old\n",
    }
    repository(project, files)
    shows = "echo $SIZE $PYTHONPATH; source activate_env.sh; echo $NAME; exit 4"
    workload = {"body": shows} if has_body else {"command": ["bash", "-c", shows]}
    job = freeze(project, runtime={"setup": SETUP}, **workload)
    later = freeze(project, runtime={"setup": SETUP}, **workload)
    unchanged = job.run(status=4)
    edit_all(project)
    assert later.run(status=4) == unchanged == ["old"] * 6 + ["lib", "old"]


def test_the_log_and_the_record_name_what_a_program_without_a_hook_reads_live(freeze, project):
    repository(project, {"a.py": "import b", "b.py": "print('old')", "kernel.cu": "old", "same.py": ""})
    hooked, isolated = freeze(project, "python", "a.py"), freeze(project, "python", "-E", "a.py")
    assert (hooked.run(), hooked.done.stderr, hooked.record.changed_files()) == (["old"], "", [])
    edit_all(project)
    changed = [f"{project}/b.py", f"{project}/kernel.cu"]
    assert (hooked.run(attempt=1), isolated.run()) == (["old"], ["new"])
    assert hooked.record.changed_files() == isolated.record.changed_files() == changed
    assert f"changed since the submit: {changed[1]}. " in hooked.done.stderr
    assert f"changed since the submit: {', '.join(changed)}. " in isolated.done.stderr


def test_what_a_shell_may_have_seen_live_is_recorded(freeze, project):
    repository(project, {"conf/a.yaml": "old", "a.py": "print(open('conf/a.yaml').read())", "made.yaml": ""})
    write(project, {"b.py": "print('old')"})
    # The job cannot tell this from an edit by hand.
    edits = "python -I -c \"for n in 'conf/a.yaml', 'b.py': open(n, 'w').write('print(2)')\""
    own = "echo x > made.yaml; python -c \"open('made.yaml')\""
    job = freeze(project, body=f"echo conf/*; {own}; {edits}; python a.py; python b.py")
    write(project, {"conf/b.yaml": ""})
    assert job.run() == ["conf/a.yaml", "conf/b.yaml", "print(2)", "2"]
    assert job.record.changed_files() == [
        f"{project}/{name}" for name in ("b.py", "conf/a.yaml", "conf/b.yaml")
    ]
    assert "conf/a.yaml has changed while the job ran" in job.done.stderr


def test_any_run_that_shares_a_copy_can_be_deleted(freeze, project):
    repository(project, {"a.py": "print('old')"})
    snapshot = Snapshot()
    first, second, third = (freeze(project, "python", "a.py", snapshot=snapshot) for _ in range(3))
    edit_all(project)
    assert first.run() == ["old"]
    shutil.rmtree(first.folder)
    shutil.rmtree(second.folder)
    assert third.run() == ["old"]


def test_a_body_that_follows_a_moved_output_is_the_stored_one(freeze, project):
    repository(project, {"env.sh": "WORD=old"})
    job = freeze(project, body="source env.sh; echo $WORD first")
    edit_all(project)
    assert job.run() == ["old", "first"]
    queued = (job.folder / "batch").read_text()
    values = plan_values(job.draft.plan)
    run = SimpleNamespace(folder=job.folder, plan_path=job.folder / "plan.toml", job_id="7")
    run.plan_path.write_text(to_toml(values))
    store_plan(run, values | {"body": "source env.sh; echo $WORD second"})
    write(
        job.folder,
        {"stored": queued.replace("first", "second"), "queued": f'source "$PWD/stored"; exit\n{queued}'},
    )
    variables = os.environ | {"CLUSTERQ_RUN_DIR": str(job.folder), "SLURM_JOB_ID": "7"}
    printed = subprocess.check_output(
        ["bash", job.folder / "queued"], cwd=job.folder, env=variables, text=True
    )
    assert printed.split() == ["old", "second"]
