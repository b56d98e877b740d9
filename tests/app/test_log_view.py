"""What a log's bytes become on screen."""

import pytest

from clusterq.app.application import ClusterqApp
from support.app import NARROW, using
from support.app_data import FixedSources


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    return tmp_path / "work/slurm-107.out"


async def test_a_log_may_come_late_hold_anything_and_be_replaced(log):
    async with using(ClusterqApp(FixedSources()), NARROW) as user:
        await user.press("enter")
        await user.sees("Waiting for work/slurm-107.out")
        log.write_bytes(b"\xff\x00\x1b[" + b"9" * 5000 + b"mafter\x1b[38;2;1m odd\x1b]8;;x\x07 codes\n\n")
        await user.sees("\ufffdafter odd codes")
        log.unlink()
        log.mkdir()
        await user.sees("not a regular file")
        log.rmdir()
        log.write_text("anew\n")
        await user.sees("anew")


async def test_a_long_line_is_reached_sideways_or_wrapped_without_losing_a_character(log):
    log.write_text("評" * 60 + "end\n")
    async with using(ClusterqApp(FixedSources()), NARROW) as user:
        await user.press("enter")
        await user.sees("評評")
        assert "end" not in user.screen_text
        await user.press("right", "right")
        await user.sees("評end")
        await user.press("w")
        await user.until(lambda: user.screen_text.count("評") == 60)


@pytest.mark.parametrize("wrap", [(), ("w",)])
async def test_a_search_shows_its_match_in_a_line_longer_than_the_screen(log, wrap):
    log.write_text("L" * 3010 + "NEEDLE" + "x" * 3000 + "\n")
    async with using(ClusterqApp(FixedSources()), NARROW) as user:
        await user.press("enter", *wrap)
        await user.sees("xxx" if wrap else "LLL")
        await user.press("slash", *"needle", "enter")
        await user.sees("NEEDLE")
