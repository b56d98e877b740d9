"""Every command, plan and link that the manual and the help show."""

import re
import shlex
import tomllib

import pytest
import typer

from clusterq.cli.main import cli
from clusterq.plan.model import WORKLOADS, Plan
from clusterq.plan.profile import Profile, load_profile
from clusterq.plan.storage import field_types, read_values
from clusterq.plan.sweep.expansion import first_run
from clusterq.services.chains.stages import check_chain
from clusterq.services.planning import Planner
from clusterq.workloads.draft import make_draft
from support.cluster import REPOSITORY, clusterq, submit_shell

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
ROOT = typer.main.get_command(cli)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def parse(line):
    """Raises for an unknown command or flag, or a missing argument. Nothing is run."""
    words = shlex.split(re.split(r" (?:[>|#]|&&) ", line)[0])[1:]
    command = ROOT
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    if words and "--help" not in words and command is not ROOT:
        command.make_context("clusterq", words)


def leaves(command):
    return (
        [leaf for inner in command.commands.values() for leaf in leaves(inner)]
        if hasattr(command, "commands")
        else [command]
    )


@each_page
def test_commands_parse_and_make_targets_exist(page):
    makefile = (REPOSITORY / "Makefile").read_text()
    for block in blocks(page, "console", "sh"):
        for line in re.findall(r"^(?:\$ )?(clusterq .*)", block.replace("\\\n", " "), re.MULTILINE):
            parse(line)
    for target in re.findall(r"(?:^|[`$] ?)make ([a-z-]+)", page.read_text(), re.MULTILINE):
        assert f"\n{target}:" in makefile


def test_a_wrong_command_would_be_noticed():
    with pytest.raises(Exception, match="No such option"):
        parse("clusterq submit --nodez 2")


@each_page
def test_plans_and_profiles_load(page, tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "me")
    for text in blocks(page, "toml"):
        (tmp_path / "shown.toml").write_text(text)
        keys = tomllib.loads(text).keys()
        if "stages" in keys:
            assert check_chain(
                Planner(), read_values(tmp_path / "shown.toml"), {}, "x", needs_slurm=False
            ).stages
        elif keys & set(WORKLOADS):
            assert make_draft(first_run(read_values(tmp_path / "shown.toml")), Profile(), None).script
        elif "format" in keys:
            assert load_profile(str(tmp_path / "shown.toml")).plan_values


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_key_of_a_plan_is_documented():
    pages = ("plans.md", "using-an-export.md", "shell.md")
    manual = "".join((REPOSITORY / "docs" / page).read_text() for page in pages)
    keys = {key.rpartition(".")[2] for key in field_types(Plan) if not key.startswith("quantize.")}
    assert {key for key in keys if not re.search(rf"`\[?{key}\]?`", manual)} == set()


@pytest.mark.parametrize("command", leaves(ROOT), ids=lambda command: command.name)
def test_each_commands_help_has_an_example_that_parses(command):
    examples = re.findall(r"Example: .*?(clusterq [^)\n]*)", command.help)
    assert examples
    for example in examples:
        parse(example)


def test_the_shell_completes_names(sandbox):
    def offered(line):
        environ = {
            "_CLUSTERQ_COMPLETE": "complete_bash",
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
        }
        return clusterq(env=environ).stdout.split()

    assert offered("clusterq submit -p ") == ["gpu", "all"]
    assert offered("clusterq submit --recipe mx") == ["mxfp4", "mxfp8"]
    assert offered("clusterq submit --template co") == ["comm-test"]
    assert submit_shell("true")["job_id"] in offered("clusterq logs ")
    assert re.fullmatch(r"clusterq \d+\.\d+\.\d+\n", clusterq("--version").stdout)
