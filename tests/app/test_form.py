import tomllib

import pytest

from clusterq.app.launch.fields import plan_fields
from clusterq.app.launch.form import PlanForm
from clusterq.app.launch.preview import preview
from clusterq.app.launch.unsent import keep_unsent, unsent_path
from clusterq.plan.profile import Profile
from clusterq.plan.template_catalogue import read_template
from clusterq.services.planning import Planner
from support.plans import ONE_JOB_TEMPLATES


def script_of(values, profile=None):
    return Planner(profile or Profile()).draft(values).script


@pytest.mark.parametrize("name", ONE_JOB_TEMPLATES)
def test_a_template_is_the_same_job_after_the_form_and_after_saving(name, tmp_path):
    form = PlanForm.of(read_template(name))
    form.save(tmp_path / "plan.toml")
    saved = tomllib.loads((tmp_path / "plan.toml").read_text())
    del saved["format"]
    assert script_of(form.values()) == script_of(saved) == script_of(read_template(name))


def test_awkward_words_and_removals_survive_the_form():
    values = {
        "command": ["sh", "-c", "echo 'a  b'\n$X", ""],
        "runtime": {"env": {"A": "x=y z"}, "mounts": []},
        "resources": {"account": ""},
    }
    assert PlanForm.of(values).values() == values


def test_every_field_has_help():
    assert [key for key, field in plan_fields().items() if not field.help] == []


def test_another_workloads_text_is_kept_but_not_used():
    form = (
        PlanForm()
        .with_text("quantize.model", "a/b")
        .with_text("workload", "command")
        .with_text("command", "ls")
    )
    assert form.values() == {"command": ["ls"]}
    assert form.with_text("workload", "quantize").values() == {"quantize": {"model": "a/b"}}


def test_a_jobs_commits_go_with_its_model():
    pinned = {"quantize": {"model": "a/b", "revision": "c" * 40, "pin": ["a/lora@" + "d" * 40]}}
    other = PlanForm.of(pinned).with_text("quantize.model", "a/").with_text("quantize.model", "a/c")
    assert other.values() == {"quantize": {"model": "a/c"}}
    assert other.with_text("quantize.model", "a/b").values() == pinned
    typed = PlanForm.of(pinned).with_text("quantize.revision", "v2").with_text("quantize.model", "a/c")
    assert typed.values() == {"quantize": {"model": "a/c", "revision": "v2"}}


@pytest.mark.parametrize(
    ("key", "text", "said"),
    [
        ("command", "echo 'open", "quote"),
        ("runtime.env", "A", "NAME=VALUE"),
        ("resources.nodes", "0", "greater than"),
        ("resources.nodse", "2", "Did you mean resources.nodes"),
    ],
)
def test_a_wrong_field_is_named_and_shown(key, text, said):
    form = PlanForm.of({"command": ["true"]}).with_text(key, text)
    result = preview(form, Planner())
    assert result.wrong_key == key
    assert said in f"{result.findings[0].message} {result.findings[0].fix}"
    assert key in [field.key for field in form.fields()]


def test_an_unsent_plan_is_private_and_whole_but_for_a_token():
    token, variables = "hf_" + "z9" * 17, {"METRIC_KEY": "eval_accuracy"}
    form = PlanForm.of({"command": ["login", token], "runtime": {"env": variables}})
    shown = preview(form, Planner())
    assert (shown.draft, shown.wrong_key) == (None, "command")
    keep_unsent(form)
    kept = tomllib.loads(unsent_path().read_text())
    assert kept == {"format": 1, "command": ["login", "<fill in: the token>"], "runtime": {"env": variables}}
    assert unsent_path().stat().st_mode & 0o777 == 0o600
