"""What goes into a copy and its record, and what stays out."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from clusterq.base.errors import ClusterqError
from clusterq.runs.code import copying, trees
from clusterq.runs.code.diff import diff_code
from clusterq.runs.code.packages import packages_of
from clusterq.runs.code.record import read_code
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.store import default_runs_dir, run_folder
from support.projects import Frozen, draft_of, edit_all, git, repository, write

TOKEN = "hf_" + "aB3dE6gH9j" * 3 + "kLmN"
SAMPLE = Path(__file__).parents[1] / "formats/code-1"
PROGRAM = {"a.py": "print('old')\n"}


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_work_tree_is_copied_without_what_is_no_code(project, monkeypatch):
    odd = ["-rf.py", "new\nline.py", "größe *[x].txt", os.fsdecode(b"\xff.py"), ":(top)x.py"]
    repository(project, {**PROGRAM, **dict.fromkeys(odd, "x"), "gone.py": "", ".gitignore": "ignored*\n"})
    (project / "gone.py").unlink()
    write(project, {"new.py": "", "ignored.py": "", "outputs/1/log.txt": "", "outputs/plot.py": ""})
    write(project, {"tools/env/pyvenv.cfg": "", "tools/env/lib/x.py": "", "tools/b.py": ""})
    write(project, {"big.jsonl": "x" * 11 * 2**20, "weights.pt": "x" * 2 * 2**20})
    write(project, {f"images/{number}.png": "" for number in range(30)})
    monkeypatch.setattr(trees, "_MOST_UNTRACKED", 30)
    os.mkfifo(project / "pipe.py")
    (project / "loop").symlink_to("loop")
    (project / "everything").symlink_to("/")
    git(project, "worktree", "add", "-q", "other-branch")
    Frozen(project / "my-runs", project, "python", "a.py")
    job = Frozen(project / "my-runs", project, "python", "a.py")
    assert job.copied == sorted([*odd, ".gitignore", "a.py", "new.py", "outputs/plot.py", "tools/b.py"])
    assert job.record.left_out == {
        "tools/env/": "an environment",
        "images/": "too many files",
        "outputs/": "outputs",
        "big.jsonl": "large",
        "weights.pt": "large",
    }
    assert "Left out of the copy, and read in place (large): big.jsonl, weights.pt." in job.record.notes
    assert stat.S_IMODE((job.folder / "code").stat().st_mode) == 0o700
    assert stat.S_IMODE((job.record.folder / "a.py").stat().st_mode) == 0o400
    assert job.run() == ["old"]


def test_a_model_that_is_written_anew_while_the_job_waits_is_read_whole(freeze, project):
    reads = "print(open('export/config.json').read(), open('conf/config.json').read())"
    repository(project, {"a.py": reads, ".gitignore": "*.safetensors\n"})
    write(project, {"export/config.json": "old", "export/model.safetensors": "", "conf/config.json": "old"})
    write(project, {".export.clusterq/1/save.json": ""})
    job = freeze(project, "python", "a.py")
    write(project, {"export/config.json": "newer", "conf/config.json": "newer"})
    assert job.copied == [".gitignore", "a.py", "conf/config.json"]
    assert job.record.left_out == {"export/": "a model"}
    assert job.run()[-2:] == ["newer", "old"]


def test_the_commit_and_the_diff_give_the_code_back(freeze, project, tmp_path):
    repository(project, {**PROGRAM, "gone.py": "x\n", "staged.py": "1\n"})
    clean = freeze(project, "python", "a.py").record
    assert (clean.commit, clean.branch) == (git(project, "rev-parse", "HEAD"), "main")
    assert (clean.dirty, clean.diff(), clean.label) == (False, "", clean.commit[:7])
    write(project, {"staged.py": "2\n"})
    git(project, "add", "-A")
    write(project, {"a.py": "changed\n", "pkg/new.py": "no newline"})
    (project / "gone.py").unlink()
    index = (project / ".git/index").read_bytes()
    dirty = freeze(project, "python", "a.py").record
    assert (project / ".git/index").read_bytes() == index
    assert dirty.dirty
    assert dirty.digest != clean.digest
    for number, patch in enumerate([dirty.patch(), diff_code(clean, dirty).encode()]):
        clone = tmp_path / f"clone-{number}"
        git(tmp_path, "clone", "-q", project, clone)
        subprocess.run(["git", "-C", clone, "apply"], input=patch, check=True)
        subprocess.run(["diff", "-r", "-x", ".git", clone, dirty.folder], check=True)
    unfrozen = freeze(project, "python", "a.py", launch={"freeze": False}).record
    assert (unfrozen.commit, unfrozen.diff(), unfrozen.folder) == (dirty.commit, dirty.diff(), None)
    assert diff_code(clean, unfrozen) is None


def test_no_secret_is_stored(freeze, project, tmp_path):
    repository(project, {**PROGRAM, ".env": "A=1\n", "job.sbatch": "true\n"})
    git(project, "remote", "add", "origin", "https://me:sesame@example.org/a.git")
    write(project, {".env": "A=sesame\n", "keys/id_rsa": "sesame", "secrets.yaml": "a: sesame"})
    write(
        project,
        {"job.sbatch": f"export HF_TOKEN={TOKEN}\n", "plan.toml": f'WANDB_API_KEY = "{"sesame" * 6}"'},
    )
    (project / "innocent.yaml").symlink_to("secrets.yaml")
    venv = write(tmp_path / "venv", {"pyvenv.cfg": ""})
    origin = {"url": "https://sesame@example.org/b.git?token=sesame", "vcs_info": {"commit_id": "abc"}}
    write(venv, {"lib/python3.11/site-packages/My_Lib-1.0.dist-info/direct_url.json": json.dumps(origin)})
    job = freeze(project, "python", "a.py", runtime={"venv": str(venv)})
    assert job.copied == ["a.py"]
    assert b"sesame" not in stored_bytes(job.folder)
    assert TOKEN.encode() not in stored_bytes(job.folder)
    assert job.record.remote == "https://example.org/a.git"
    assert job.record.packages == {"my-lib": "1.0 (https://example.org/b.git@abc)"}


def test_the_job_lists_the_packages_that_it_finds(freeze, project, tmp_path):
    job = freeze(repository(project, {"json.py": "print('own')", "a.py": "import json"}), "python", "a.py")
    assert not packages_of(job.record).seen_by_job
    write(tmp_path / "later", {"added-2.0.dist-info/METADATA": ""})
    assert job.run(PYTHONPATH=str(tmp_path / "later")) == ["own"]
    found = packages_of(job.record)
    assert (found.seen_by_job, found.environment) == (True, sys.prefix)
    assert (found.versions["added"], found.versions["pytest"]) == ("2.0", pytest.__version__)


def test_outside_git_only_the_script_and_its_modules_are_copied(freeze, project):
    wanted = {
        **PROGRAM,
        "b.py": "",
        "pkg/__init__.py": "",
        "pkg/sub/c.py": "",
        "conf/x/a.yaml": "",
        "in.txt": "",
    }
    write(project, {**wanted, "data.csv": "", "other/setup.py": "", "venv/pyvenv.cfg": "", "venv/x.py": ""})
    assert freeze(project, "python", "a.py", "in.txt").copied == sorted(wanted)
    assert not freeze(project, "hostname").record.frozen


def test_a_home_that_is_a_repository_is_no_project(freeze, tmp_path, monkeypatch):
    home = repository(tmp_path / "home", {".bashrc": "", "diary.txt": ""})
    monkeypatch.setenv("HOME", str(home))
    job = freeze(write(home / "work", PROGRAM), "python", "a.py")
    assert (job.copied, job.record.commit) == (["a.py"], "")


@pytest.mark.parametrize("case", ["no-commit", "ignored", "second-work-tree", "no-git", "dubious"])
def test_the_script_is_frozen_whatever_state_git_is_in(freeze, project, tmp_path, monkeypatch, case):
    if case == "no-commit":
        git(write(project, PROGRAM), "init", "-q")
    else:
        repository(project, {**PROGRAM, ".gitignore": "scratch"})
    if case == "ignored":
        project = write(project / "scratch", PROGRAM)
    if case == "second-work-tree":
        git(project, "worktree", "add", "-q", tmp_path / "second")
        project = tmp_path / "second"
    with monkeypatch.context() as patch:
        if case == "no-git":
            patch.setenv("PATH", "")
        if case == "dubious":
            patch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
            patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
            patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        job = freeze(project, "python", "a.py")
    edit_all(project)
    assert job.run() == ["old"]
    assert bool(job.record.commit) == (case in ("ignored", "second-work-tree"))
    reason = {"no-git": "git is not installed", "dubious": "dubious ownership"}.get(case)
    assert [reason in note for note in job.record.notes] == ([True] if reason else [])


def test_a_file_that_changes_during_the_copy_is_copied_again(freeze, project, monkeypatch):
    repository(project, {"a.py": "0", "grows.csv": "0"})
    write_copy, saves = copying.write_copy, iter(["1"])

    def with_another_writer(target, content, status):
        write_copy(target, content, status)
        name = Path(target).name
        with (project / name).open("a") as file:
            file.write(next(saves, "") if name == "a.py" else "more")

    monkeypatch.setattr(copying, "write_copy", with_another_writer)
    job = freeze(project, "python", "a.py")
    assert (job.record.folder / "a.py").read_text() == "01"
    assert (job.copied, job.record.left_out) == (["a.py"], {"grows.csv": "being written"})
    saves = iter("1" * 100)
    with pytest.raises(ClusterqError, match=r"a\.py keeps changing"):
        freeze(project, "python", "a.py")


def test_a_full_disk_is_told_and_leaves_nothing(project, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    draft = draft_of(repository(project, PROGRAM), "python", "a.py")
    monkeypatch.setattr(os, "utime", full)
    with pytest.raises(ClusterqError, match="quota exceeded") as caught, run_folder(None, "a") as folder:
        Snapshot().give_to(folder, draft)
    assert "Nothing was submitted" in caught.value.fix
    assert not list(default_runs_dir().iterdir())


def test_the_jobs_of_one_submit_share_a_copy(freeze, project):
    repository(
        project, {"a.py": "import sys; print(open(sys.argv[1]).read())", "1.txt": "old", "2.txt": "old"}
    )
    commands = [("python", "a.py", name) for name in ("1.txt", "2.txt")]
    snapshot = Snapshot([draft_of(project, *command) for command in commands])
    first = freeze(project, *commands[0], snapshot=snapshot)
    edit_all(project)
    second = freeze(project, *commands[1], snapshot=snapshot)
    assert second.record.folder.samefile(first.record.folder)
    assert second.run() == ["old"]
    again = freeze(project, *commands[1], snapshot=Snapshot.of_run(second.folder, "1"))
    shutil.rmtree(first.folder)
    assert again.run() == ["old"]


def test_runs_that_were_moved_together_keep_their_shared_copy(freeze, project, tmp_path):
    repository(project, PROGRAM)
    write(project, {"b.py": "# not committed"})
    snapshot = Snapshot()
    first, _ = (freeze(project, "python", "a.py", snapshot=snapshot) for _ in range(2))
    moved = first.folder.parent.rename(tmp_path / "archive") / first.folder.name
    edit_all(project)
    assert "not committed" in read_code(moved).diff()
    assert freeze(project, "python", "a.py", snapshot=Snapshot.of_run(moved, "1")).run() == ["old"]


def test_a_quantization_freezes_only_a_recipe_file(freeze, project):
    recipe = "imports: {base: recipes/parts/base}\nquantize: {algorithm: max, quant_cfg: []}"
    repository(project, {**PROGRAM, "recipes/mine.yaml": recipe, "recipes/parts/base.yaml": "a: 1"})
    built_in = freeze(project, quantize={"model": "org/model", "recipe": "fp8"})
    assert [path.name for path in built_in.folder.iterdir()] == ["code.json"]
    own = freeze(project, quantize={"model": "org/model", "recipe": "recipes/mine.yaml"})
    assert own.copied == ["mine.yaml", "parts/base.yaml"]


def test_a_stored_record_opens_and_a_damaged_one_counts_as_none(tmp_path):
    record = read_code(SAMPLE)
    assert (record.branch, record.dirty, record.files) == ("main", True, 1)
    assert "+print('new')" in record.diff()
    assert packages_of(record) == ("/tmp/sample/env", {"torch": "2.9.0"}, True)

    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    (listing,) = folder.glob("installed/*")
    listing.write_bytes(listing.read_bytes()[:-3])
    assert packages_of(read_code(folder)) == ("/tmp/sample/env", {"torch": "2.8.0"}, False)
    text = (folder / "code.json").read_text()
    wrong = [
        json.loads(text) | change for change in ({"trees": []}, {"notes": [1]}, {"packages": {"a": None}})
    ]
    for damaged in ("", text[:50], "[]", *map(json.dumps, wrong)):
        (folder / "code.json").write_text(damaged)
        assert read_code(folder) is None


def test_a_slow_disk_gets_the_same_copy_from_threads(freeze, project, monkeypatch):
    files = {f"pkg{number % 3}/m{number}.py": str(number) for number in range(60)}
    monkeypatch.setattr("clusterq.base.many_files._SLOW_FILE_SECONDS", 0)
    job = freeze(repository(project, files), "true")
    assert {name: (job.record.folder / name).read_text() for name in job.copied} == files
