"""Starting the app, its settings, and the command palette."""

import re

import pytest

from clusterq.app.application import ClusterqApp
from clusterq.app.key_clashes import clashes
from clusterq.app.keys import KEYS
from clusterq.app.settings import Settings, load_settings, settings_path
from clusterq.base.errors import BadInput
from support.app import using
from support.app_data import FixedSources
from support.cluster import REPOSITORY, clusterq


def write_settings(text):
    settings_path().parent.mkdir(parents=True)
    settings_path().write_text(text)


def test_without_a_terminal_the_bare_command_prints_help():
    assert "Usage" in clusterq().stdout


async def test_it_opens_on_the_cluster_when_there_are_no_jobs():
    async with using(ClusterqApp(FixedSources(jobs=()))) as user:
        await user.sees("Partitions")


async def test_a_key_with_two_meanings_is_pointed_out():
    assert clashes({name: keys for name, (keys, _, _) in KEYS.items()}) == []
    write_settings('[keys]\njob.hold = "/"\n')
    async with using(ClusterqApp(FixedSources(), load_settings())) as user:
        await user.is_told("both jobs.filter and job.hold")


@pytest.mark.parametrize("key", ["E", "F", "A", "K", "exclamation_mark", "equals_sign", "dollar_sign"])
async def test_a_stored_key_keeps_its_meaning_when_a_default_wants_it(key):
    write_settings(f'[keys]\njob.cancel = "{key}"\n')
    async with using(ClusterqApp(FixedSources(), load_settings())) as user:
        await user.sees("cancel")
        await user.press(key)
        await user.sees("Cancel job 107?")
        assert [notice.message for notice in user.app._notifications] == []


async def test_a_remapped_key_works_and_the_footer_shows_it():
    write_settings('[keys]\njob.cancel = "x"\n"app.cluster" = "f2"\n')
    async with using(ClusterqApp(FixedSources(), load_settings())) as user:
        await user.sees("x cancel", "f2 Cluster")
        await user.press("c", "x")
        await user.sees("Cancel job 107?")
        await user.press("escape", "f2")
        await user.sees("Partitions")


async def test_the_palette_runs_a_screens_commands_and_a_theme_is_remembered():
    write_settings("# mine\n")
    async with using(ClusterqApp(FixedSources(), load_settings())) as user:
        await user.press("ctrl+p", *"reverse")
        await user.sees("Reverse the order")
        await user.stops_seeing("Filter the list")
        await user.press("enter")
        await user.sees("by state, reversed")
        await user.press("ctrl+p", *"q-light", "enter")
        await user.until(lambda: load_settings().theme == "clusterq-light")
    assert "# mine" in settings_path().read_text()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("theme = ", "not valid TOML"),
        ('theme = "clusterq-lite"', "Did you mean clusterq-light"),
        ('[keys]\n"job.cancle" = "x"', "Did you mean job.cancel"),
        ('[keys]\n"job.cancel" = "contrl-x"', "no key"),
        ('columns = ["name", "los"]', "Did you mean loss"),
        ('columns = "name"', "no list of columns"),
        ("colour = 1", "unknown key, colour"),
    ],
)
def test_wrong_settings_are_named(text, said):
    write_settings(text)
    with pytest.raises(BadInput, match=said):
        load_settings()


def test_stored_settings_open():
    write_settings((REPOSITORY / "tests/formats/app_settings/app.toml").read_text())
    assert load_settings() == Settings("nord", {"job.cancel": "x"}, ("state", "name", "gpu_use", "where"))


def test_the_manual_lists_every_key():
    assert set(
        re.findall(r"^\| `(\w+\.\w+)` \|", (REPOSITORY / "docs/keys.md").read_text(), re.MULTILINE)
    ) == set(KEYS)
