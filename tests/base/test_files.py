"""Who can read the files that clusterq writes, and how it reads those that people write."""

import os
import stat

import pytest

from clusterq.base.errors import BadInput
from clusterq.base.files import write_atomically
from clusterq.plan.storage import read_values
from clusterq.runs.store import run_folder


@pytest.mark.parametrize(
    ("before", "private", "after"),
    [
        (None, True, 0o600),
        (0o644, True, 0o600),
        (None, False, 0o644),
        (0o600, False, 0o600),
        (0o664, False, 0o664),
    ],
)
def test_a_file_is_never_more_open_than_it_ends(tmp_path, monkeypatch, before, private, after):
    path, while_written, fsync = tmp_path / "plan.toml", [], os.fsync
    if before:
        path.touch()
        path.chmod(before)
    monkeypatch.setattr(os, "fsync", lambda fd: (while_written.append(os.fstat(fd).st_mode), fsync(fd)))
    umask = os.umask(0o022)
    try:
        write_atomically(path, "key", private=private)
    finally:
        os.umask(umask)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("key", after)
    assert stat.S_IMODE(while_written[0]) & ~after == 0
    assert list(tmp_path.iterdir()) == [path]


def test_the_group_cannot_swap_a_run_or_a_profile_under_umask_002(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "new/state"))
    umask = os.umask(0o002)
    try:
        write_atomically(tmp_path / "new/profile.toml", "", private=True)
        with run_folder(None, "job") as folder:
            made = [path for path in folder.parents if path.is_relative_to(tmp_path / "new")]
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *made)] == [0o700] + [0o755] * 4


@pytest.mark.parametrize(
    ("text", "advice"), [('name\xa0= "a"', "no-break"), ('```toml\nname = "a"\n```', "```")]
)
def test_a_plan_pasted_from_a_page_is_told_so(tmp_path, text, advice):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(BadInput, match=advice):
        read_values(tmp_path / "plan.toml")


def test_a_link_stays_and_its_target_is_replaced(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"
