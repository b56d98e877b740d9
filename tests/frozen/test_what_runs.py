"""Real programs under the hook. Each file says `old` at the submit, and `new` by the time that it runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.projects import edit_all, git, repository, write

TRAIN = """\
#!/usr/bin/env python3
import sys, helper, pkg.model
print("old", helper.WORD, pkg.model.WORD, *(open(word.split("=")[-1]).read() for word in sys.argv[1:] if "." in word))
"""
FILES = {
    "train.py": TRAIN,
    "helper.py": "WORD = 'old'",
    "pkg/__init__.py": "",
    "pkg/model.py": "WORD = 'old'",
    "pkg/__main__.py": TRAIN,
    "conf/a.yaml": "old",
    "prompts.txt": "old",
    "env.sh": "WORD=old\n",
    "inner.sh": "#!/bin/bash\necho old\n",
    "run.sh": '#!/bin/bash\nsource "$(dirname "${BASH_SOURCE[0]}")/env.sh"\necho old $WORD\n./inner.sh\n'
    'export PYTHONPATH=.\npython train.py "$@"\n',
    "posix.sh": "#!/bin/sh\n. ./env.sh\necho old $WORD\nPYTHONPATH=. python train.py\n",
}
COMMANDS = {
    "python train.py --config=conf/a.yaml --prompts prompts.txt": 5,
    "./train.py conf/a.yaml": 4,
    "python -u -m pkg model.file=prompts.txt": 4,
    "python -m train": 3,
    "python -c __import__('runpy').run_path('train.py')": 3,
    "env PYTHONPATH=. python train.py": 3,
    "bash run.sh conf/a.yaml": 7,
    "bash -eu run.sh": 6,
    "./run.sh": 6,
    "sh posix.sh": 5,
    "./posix.sh": 5,
}


@pytest.mark.parametrize("is_repository", [True, False], ids=["git", "plain"])
def test_every_way_to_start_a_program_runs_the_submitted_code(freeze, project, is_repository):
    (repository if is_repository else write)(project, FILES)
    jobs = {freeze(project, *command.split()): count for command, count in COMMANDS.items()}
    jobs[freeze(project, body="bash run.sh\npython train.py")] = 9
    jobs[freeze(project, "bash", "-c", "PYTHONPATH=. python train.py; ./inner.sh")] = 4
    jobs[freeze(project, body="source env.sh; echo $WORD")] = 1
    jobs[freeze(project, body="PYTHONPATH=. python train.py")] = 3
    if is_repository:
        jobs[freeze(project, "cat", "prompts.txt")] = 1
    unfrozen = freeze(project, "python", "train.py", launch={"freeze": False})
    edit_all(project)
    # This also leaves Python's caches of the new code.
    assert unfrozen.run() == ["new"] * 3
    for job, count in jobs.items():
        assert job.run() == ["old"] * count, job.draft.plan.command


def test_a_checkout_that_removes_the_files_changes_nothing(freeze, project):
    asks_first = (
        "import os, space.module; print(os.path.isfile('conf/a.yaml') and open('conf/a.yaml').read())"
    )
    repository(project, FILES | {"asks.py": asks_first, "space/module.py": ""})
    commands = (
        "python train.py --prompts prompts.txt",
        "./train.py",
        "python -m pkg",
        "./run.sh",
        "python asks.py",
    )
    jobs = [freeze(project, *command.split()) for command in commands]
    jobs.append(freeze(project, body='sh posix.sh; A=1 "$PWD/train.py" | cat; ./posix.sh'))
    git(project, "rm", "-rq", ".")
    assert [job.run() for job in jobs] == [["old"] * count for count in (4, 3, 3, 6, 1, 13)]


def test_a_changed_script_sees_what_it_would_see_without_the_copy(freeze, project, monkeypatch):
    script = """\
import inspect, json, multiprocessing, os, pickle, shutil, sys
def work():
    return "old"
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        word = pool.apply(work)
    class Keeps:
        opener = open
    seen = [__file__, __spec__, __package__, sys.argv, sys.path, work.__code__.co_filename, word]
    seen += [inspect.getsource(work), Keeps().opener(__file__).name, pickle.loads(pickle.dumps(open)) is open]
    print(json.dumps([*seen, os.stat in os.supports_fd, shutil.rmtree.avoids_symlink_attacks]), flush=True)
    open("old.missing")
"""
    repository(project, {"scripts/a.py": script})
    monkeypatch.delenv("PYTHONPATH", raising=False)
    plain = subprocess.run([sys.executable, "scripts/a.py", "x"], cwd=project, capture_output=True, text=True)
    job = freeze(project, "python", "scripts/a.py", "x")
    edit_all(project)
    job.run(status=1)
    assert json.loads(job.done.stdout) == json.loads(plain.stdout)
    assert job.done.stderr.splitlines()[-3:] == plain.stderr.splitlines()[-3:]


def test_a_shell_script_sees_what_it_would_see_without_the_copy(freeze, project):
    script = """\
set -u
echo "$0" "${BASH_SOURCE[0]}" $# "$2" $LINENO
(return 0 2> /dev/null) && echo sourced
source tools/options.sh
cat <<'END'
source $BASH_SOURCE PYTHONPATH=old
END
cd "$(dirname "$BASH_SOURCE")" && pwd
old-command
"""
    options = 'echo "$1" "$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\n'
    repository(project, {"tools/run.sh": script, "tools/options.sh": options})
    command = ["bash", "tools/run.sh", "a", "b  c"]
    plain = subprocess.run(command, cwd=project, capture_output=True, text=True)
    job = freeze(project, *command)
    edit_all(project)
    job.run(status=127)
    assert (job.done.stdout, job.done.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("where", ["body", "file", "sourced"])
def test_a_shell_reads_its_own_python_path_and_keeps_the_hooks(freeze, project, where):
    settings = [
        "export PYTHONPATH=${PYTHONPATH:-src}",
        ': "${PYTHONPATH:=src}"; export PYTHONPATH',
        'if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=src; fi',
        'export "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}src"',
        'export PYTHONPATH=wrong; unset PYTHONPATH; export PYTHONPATH="${PYTHONPATH-src}"',
        # The empty entry that this leaves stands for the working folder.
        "cd src; export PYTHONPATH=$PYTHONPATH:/nowhere",
    ]
    run = 'python "$TOP/tools/a.py"; echo "[${PYTHONPATH}]" \'$PYTHONPATH\''
    text = "".join(f"({setting}; {run})\n" for setting in settings)
    text += "env PYTHONPATH=${PYTHONPATH:-src} python tools/a.py\nsh -c 'PYTHONPATH=src python tools/a.py'\n"
    repository(project, {"src/lib.py": "print('old')", "tools/a.py": "import lib", "run.sh": text})
    environ = {
        **os.environ,
        "TOP": str(project),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    environ.pop("PYTHONPATH", None)
    plain = subprocess.run(["bash", "run.sh"], cwd=project, env=environ, capture_output=True, text=True)
    job = freeze(project, body={"body": text, "file": "bash run.sh", "sourced": "source ./run.sh"}[where])
    write(project, {"src/lib.py": "print('new')"})
    assert job.run(TOP=str(project)) == plain.stdout.split()
    assert plain.stdout.count("old") == len(settings) + 2


FINDER = """\
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {path!r}) if name == "lib" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("style", ["pth", "finder"])
@pytest.mark.parametrize("where", ["here", "another-repository", "outside-git"])
def test_the_console_script_of_an_editable_install(freeze, tmp_path, style, where):
    files = {
        "src/lib/__init__.py": "from lib import core",
        "src/lib/core.py": "print('old')",
        "pyproject.toml": "",
    }
    source = (write if where == "outside-git" else repository)(tmp_path / "lib source", files)
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
    write(site, {"lib-1.0.dist-info/direct_url.json": json.dumps(origin)})
    if style == "pth":
        write(site, {"lib.pth": f"{source}/src\n"})
    else:
        write(
            site, {"lib.pth": "import hook\n", "hook.py": FINDER.format(path=f"{source}/src/lib/__init__.py")}
        )
    write(venv, {"bin/lib-train": f"#!{venv}/bin/python\nimport lib\n"})
    workdir = source if where == "here" else write(tmp_path / "work", {"notes": ""})
    job = freeze(workdir, "lib-train", runtime={"venv": str(venv)})
    edit_all(source)
    assert job.run() == ["old"]


def test_outputs_land_where_they_always_did(freeze, project):
    script = """\
import pathlib, sys
here = pathlib.Path(__file__).parent
(here / "made").mkdir()
for path in (here / "made/a", here / "beside", pathlib.Path(sys.argv[2]).parent / "by-config", *sys.argv[4::2]):
    with open(path, "a") as file:
        file.write("written")  # old
"""
    repository(
        project, {"a.py": script, "conf/a.yaml": "old", "table.txt": "old ", "b.yaml": "old ", "c.txt": "old"}
    )
    job = freeze(project, "python", "a.py", "--config", "conf/a.yaml", "--table", "table.txt", "-x", "b.yaml")
    other = freeze(project, "sort", "-o", "c.txt", "conf/a.yaml")
    unchanged = freeze(project, "cp", "table.txt", "target.txt")
    before = job.copied
    edit_all(project)
    job.run()
    for name in ("made/a", "beside", "conf/by-config"):
        assert (project / name).read_text() == "written"
    assert (project / "table.txt").read_text() == (project / "b.yaml").read_text() == "new written"
    assert job.copied == before
    other.run()
    assert (project / "c.txt").read_text() == "old\n"
    unchanged.run()
    assert (project / "target.txt").read_text() == "new written"


def test_another_program_never_writes_into_the_copy(freeze, project):
    repository(project, {"a.txt": "a", "b.txt": "old"})
    job = freeze(project, "cp", "a.txt", "b.txt")
    edit_all(project)
    job.run()
    assert (project / "b.txt").read_text() == "a"
    assert (job.record.folder / "b.txt").read_text() == "old"
    assert [kept.read_text() for kept in job.folder.glob("overwritten/*")] == ["new"]


def test_what_a_script_writes_beside_a_changed_argument_lands_there(freeze, project):
    script = 'mkdir "$(dirname "$1")/out"; cat "$1" "$(dirname "$1")/base.yaml" > "$(dirname "$1")/out/seen"'
    repository(project, {"run": script, "conf/a.yaml": "old", "conf/base.yaml": "old"})
    job = freeze(project, "bash", "run", "conf/a.yaml")
    edit_all(project)
    job.run()
    assert (project / "conf/out/seen").read_text() == "oldold"
    assert (project / "conf/a.yaml").read_text() == "new"


COUNTS = """\
import os, sys
path = sys.argv[-1]
count = int(open(path).read()) + 1
print(count)
"""
SAVES = {
    "open": "open(path, 'w').write(str(count))",
    "rename": "open('draft', 'w').write(str(count)); os.replace('draft', path)",
    "unseen": "os.system(f'echo {count} > {path}')",
}


@pytest.mark.parametrize(
    ("name", "how"), [("step.txt", "open"), ("step.txt", "unseen"), ("a.yaml", "rename"), ("a.pt", "unseen")]
)
def test_a_requeued_job_reads_back_what_it_saved(freeze, project, name, how):
    repository(project, {"a.py": COUNTS + SAVES[how], name: "0"})
    job = freeze(project, "python", "a.py", name)
    assert [job.run(attempt) for attempt in range(3)] == [["1"], ["2"], ["3"]]


def test_a_job_reads_what_another_job_wrote_while_it_waited(freeze, project):
    repository(project, {"a.py": COUNTS + SAVES["open"], "best.yaml": "0"})
    jobs = [freeze(project, "python", "a.py", "--config", "best.yaml") for _ in range(2)]
    assert [job.run() for job in jobs] == [["1"], ["2"]]


def test_a_job_that_waits_for_another_reads_untracked_inputs_in_place(freeze, project):
    write(repository(project, {"a.py": COUNTS}), {"made.txt": "0"})
    job = freeze(project, "python", "a.py", "made.txt")
    write(project, {"made.txt": "5"})
    assert job.run(SLURM_JOB_DEPENDENCY="afterok:6") == ["6"]


def test_an_edit_that_the_job_overwrites_unseen_is_kept(freeze, project):
    repository(project, {"a.py": COUNTS + SAVES["open"], "a.yaml": "0"})
    job = freeze(project, "python", "a.py", "a.yaml")
    write(project, {"a.yaml": "50"})
    assert job.run() == ["1"]
    (kept,) = job.folder.glob("overwritten/*")
    assert kept.read_text() == "50"
    assert "a.yaml has changed since the submit" in job.done.stderr
    assert str(kept) in job.done.stderr


def test_what_the_jobs_own_shell_makes_is_what_it_reads(freeze, project):
    repository(project, {"show.py": "import made; print(open('a.yaml').read())", "a.yaml": "stale"})
    write(project, {"made.py": "print('stale')", "made.sh": "echo stale"})
    body = """\
for name in a.yaml made.py made.sh; do : > $name; done
echo fresh > a.y''aml; echo "print('fresh')" > made.p''y; echo echo fresh > made.s''h
python show.py; bash made.sh"""
    assert freeze(project, body=body).run() == ["fresh"] * 3
    git(project, "add", "-A")
    # Of another length, since Python's own cache misses an edit of the same size within a second.
    assert freeze(project, body="sed -i s/fresh/anew/ made.* a.yaml\npython show.py").run() == ["anew"] * 2


def test_a_job_that_checks_out_its_own_code_is_left_to(freeze, project):
    repository(project, {"a.py": "print('old')"})
    git(project, "branch", "first")
    edit_all(project)
    git(project, "commit", "-qam", "Change")
    job = freeze(project, body="git checkout -q first\npython a.py")
    assert job.run() == ["old"]
    assert job.record.notes == ["The code is not frozen, since the job chooses its own with `git checkout`."]


def test_ignored_files_are_found_beside_the_code(freeze, project):
    script = """\
import pathlib, pkgutil, pkg._version
here = pathlib.Path(__file__).parent
print(pkg._version.WORD, (here / "data/set").read_text(), (here / ".env").read_text())
print((here / "pkg/template.txt").read_text(), pkgutil.get_data("pkg", "template.txt").decode())
"""
    files = {
        "a.py": script,
        "pkg/__init__.py": "",
        "pkg/template.txt": "old",
        ".gitignore": "_version.py\ndata",
    }
    repository(project, files)
    write(project, {"pkg/_version.py": "WORD = 'old'", "data/set": "old", ".env": "old"})
    job = freeze(project, "python", "a.py")
    edit_all(project)
    assert job.run() == ["new", "new", "new", "old", "old"]


def test_submodules_nested_repositories_links_and_a_subfolder(freeze, project, tmp_path):
    script = """\
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), ".."))
import vendored.a, nested.b, linked.c, alias
"""
    repository(project, {"exp/a.py": script, "real/c.py": "print('old')", "real/d.py": "print('old')"})
    git(project, "submodule", "add", "-q", repository(tmp_path / "up", {"a.py": "print('old')"}), "vendored")
    repository(project / "nested", {"b.py": "print('old')"})
    (project / "linked").symlink_to("real")
    (project / "alias.py").symlink_to("real/d.py")
    (tmp_path / "shortcut").symlink_to(project)
    job = freeze(tmp_path / "shortcut/exp", "python", "a.py")
    edit_all(project)
    assert job.run() == ["old"] * 4
    assert sorted(job.record.other_commits) == [f"{project}/nested", f"{project}/vendored"]


def test_the_environments_own_hooks_still_run(freeze, project, tmp_path):
    write(tmp_path / "site", {"sitecustomize.py": "print('site')", "bash-env": "echo bash-env\n"})
    repository(project, {"run.sh": "python -c pass\n"})
    job = freeze(project, "bash", "run.sh")
    seen = job.run(PYTHONPATH=str(tmp_path / "site"), BASH_ENV=str(tmp_path / "site/bash-env"))
    # The batch shell, the task's shell and the script each read it once.
    assert seen == ["bash-env"] * 3 + ["site"]


def test_a_job_that_this_one_submits_is_not_given_its_code(freeze, project):
    repository(project, FILES)
    job = freeze(project, body="export SLURM_JOB_ID=8; python train.py; bash inner.sh")
    edit_all(project)
    assert job.run() == ["new"] * 4


@pytest.mark.parametrize(
    "emptied",
    ["*/train.py", ".clusterq/sitecustomize.py", ".clusterq/begin.sh", ".clusterq/scripts/*/*/inner.sh"],
)
def test_an_emptied_file_of_the_copy_never_passes_for_a_success(freeze, project, emptied):
    repository(project, FILES)
    job = freeze(project, body="bash inner.sh && python train.py")
    (path,) = (job.folder / "code").glob(emptied)
    path.unlink()
    path.touch()
    job.run(status=1)
    assert "frozen code" in job.done.stderr


def test_a_job_whose_copy_is_damaged_fails_and_says_so(freeze, project):
    repository(project, FILES)
    job = freeze(project, body="python train.py")
    os.truncate(job.folder / "code/.clusterq/index", 20)
    assert job.run(status=1) == []
    assert "cannot read the job's frozen code" in job.done.stderr
    shutil.rmtree(job.folder / "code")
    assert job.run(status=1) == []
    assert "frozen code is gone" in job.done.stderr
