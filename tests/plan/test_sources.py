"""Plan files, profiles and --set: their precedence, and their mistakes."""

import codecs
import tomllib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clusterq.base.errors import BadInput
from clusterq.plan.flag_values import flags_as_values, parse_assignment
from clusterq.plan.profile import Profile, load_profile
from clusterq.plan.secrets import redact
from clusterq.plan.storage import read_values, to_toml
from clusterq.preflight.credentials import check_credentials
from clusterq.workloads.draft import make_draft
from support.cluster import clusterq_json
from support.plans import draft

TOKEN = "hf_" + "Ab3" * 12


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_flags_beat_the_plan_which_beats_the_profile_which_beats_sbatch_variables(write, private_home):
    write(
        "team.toml",
        '[resources]\naccount = "team"\nqos = "team"\nmem = "1G"\n[runtime]\nenv = {A = "team", B = 1}',
    )
    write(
        private_home / "config/clusterq/sites/default.toml",
        f'extends = "{write("x", "").parent}/team.toml"\nresources.qos = "mine"',
    )
    write("plan.toml", 'command = ["true"]\n[resources]\nmem = "2G"\nnodes = 2\n[runtime.env]\nA = "plan"')
    environ = {"SBATCH_ACCOUNT": "variable", "SBATCH_PARTITION": "variable"}
    plan = clusterq_json("submit", "plan.toml", "-N3", "--set=time=15", "--env=C=", "--dry-run", env=environ)[
        "plan"
    ]
    expected = {
        "partition": "variable",
        "account": "team",
        "qos": "mine",
        "mem": "2G",
        "nodes": 3,
        "time": "15",
    }
    assert expected.items() <= plan["resources"].items()
    assert plan["runtime"]["env"] == {"A": "plan", "B": "1", "C": ""}


def test_a_chosen_runtime_replaces_the_profiles_and_mounts_add_up():
    profile = Profile(
        plan_values={"runtime": {"image": "site", "mounts": ["/a"]}, "quantize": {"device": "cpu"}}
    )
    assert draft({"runtime.venv": "/v"}, profile=profile).plan.runtime.image is None
    assert draft({"runtime.image": ""}, profile=profile).plan.runtime.image is None
    assert draft({"runtime.mounts": ["/b"]}, profile=profile).plan.runtime.mounts == ["/a", "/b"]
    assert draft({"quantize.model": "a/b"}, profile=profile).plan.quantize.device == "cpu"
    assert draft(base={"comm_test": {"timeout": 5}}, profile=profile).plan.comm_test.device == "cpu"


def test_a_flag_beats_the_type_in_a_plans_count_and_other_gres_join_the_gpus(write):
    write("plan.toml", 'command = ["true"]\nresources.gpus_per_node = "h100:2"')
    assert (
        clusterq_json("submit", "plan.toml", "--gpu-type=a100", "--dry-run")["plan"]["resources"]["gpu_type"]
        == "a100"
    )
    script = clusterq_json("submit", "plan.toml", "--gres=nvme:9,gpu:4", "--no-requeue", "--dry-run")[
        "script"
    ]
    directives = [line for line in script.splitlines() if line.startswith("#SBATCH --gres")]
    assert directives == ["#SBATCH --gres=gpu:h100:4,nvme:9"]
    assert "#SBATCH --no-requeue\n" in script


def test_profiles_are_found_by_name_and_expand_variables(write, private_home, monkeypatch):
    write(private_home / "machine/clusterq/sites/lab.toml", 'runs_dir = "/scratch/$WHO/runs"')
    with pytest.raises(BadInput, match=r"uses \$WHO, which is not set"):
        load_profile("lab")
    monkeypatch.setenv("WHO", "me")
    monkeypatch.setenv("CLUSTERQ_SITE", "lab")
    assert str(load_profile().runs_dir) == "/scratch/me/runs"
    with pytest.raises(BadInput, match="Did you mean lab"):
        load_profile("labb")
    with pytest.raises(BadInput, match="extends itself"):
        load_profile(str(write("loop.toml", 'extends = "./loop.toml"')))


def test_a_relative_runs_dir_starts_at_the_profile_that_gives_it(write, tmp_path, monkeypatch):
    write("team/site.toml", 'runs_dir = "runs"')
    write("mine/site.toml", 'extends = "../team/site.toml"')
    assert load_profile("team/site.toml").runs_dir == tmp_path / "team/runs"
    monkeypatch.chdir("mine")
    assert load_profile("site.toml").runs_dir == tmp_path / "team/runs"


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_plans_open_however_they_were_saved(write, encode):
    text = 'name = "größe"\nbody = """\na\nb"""\n'
    assert read_values(write("plan.toml", encode(text))) == {"name": "größe", "body": "a\nb"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[resources\n", "not valid TOML.*line 2"),
        ("resources.node = 2", "unknown key, resources.node. Did you mean resources.nodes"),
        ("nodes = 2", "Did you mean resources.nodes"),
        ("resources.gpus-per-node = 2", "Did you mean resources.gpus_per_node"),
        ("quantize.modle = 'a/b'", "Did you mean quantize.model"),
        ("resources.nodes = 0", "resources.nodes must be greater than or equal to 1"),
        ("resources.nodes = true", "resources.nodes must be a number"),
        ("resources.time = '4x'", "resources.time must be a time"),
        ("resources.mem = 'lots'", "resources.mem must be a whole number"),
        ("resources = 3", "resources must be a table"),
        ('name = "a\\n#SBATCH --nodes=9"', "name must be one line"),
        ("runtime.env = {'A B' = '1'}", "must be a variable name"),
        ("runtime = {venv = 'a', image = 'b'}", "has both image and venv"),
        ("resources.directives = ['nice']", "must be one option"),
        ("resources.ntasks_per_node = 4", "--launcher srun"),
        ("quantize.seq_len = 4", "--seq-len is for a quantization"),
        ("quantize.model = 'a/b'", "has both quantize and command"),
        ("format = 2", "Upgrade clusterq"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(write, text, message):
    with pytest.raises(BadInput, match=message):
        make_draft(read_values(write("plan.toml", f'command = ["true"]\n{text}')), Profile(), None)


def test_an_unquoted_time_is_taken_as_meant(write):
    values = read_values(write("plan.toml", "resources.time = 04:30:00"))
    assert draft(base=values).plan.resources.time == "04:30:00"


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("resources.nodes=2", {"resources": {"nodes": "2"}}),
        ("gpu-request=gres", {"resources": {"gpu_request": "gres"}}),
        ("modules=cuda/12", {"runtime": {"modules": ["cuda/12"]}}),
        ("modules=12", {"runtime": {"modules": ["12"]}}),
        ('modules=["a", "b"]', {"runtime": {"modules": ["a", "b"]}}),
        ("runtime.env.A=b=c", {"runtime": {"env": {"A": "b=c"}}}),
    ],
)
def test_set_reaches_any_key(assignment, expected):
    assert parse_assignment(assignment) == expected


@pytest.mark.parametrize(
    ("gres", "gpu_type", "count"),
    [("gpu", None, 1), ("gpu:4", None, 4), ("gpu:h100", "h100", 1), ("gpu:h100:2", "h100", 2)],
)
def test_gres_is_read_as_sbatch_reads_it(gres, gpu_type, count):
    resources = flags_as_values({"gres": gres})["resources"]
    assert (resources.get("gpu_type"), int(resources["gpus_per_node"])) == (gpu_type, count)


@settings(max_examples=200, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\n\r\"'\\")))
def test_any_text_survives_being_saved(text):
    values = {"body": text, "command": [text] * 30, "runtime": {"env": {"A": text}}}
    assert tomllib.loads(to_toml(values)) == {"format": 1, **values}


def test_a_token_in_a_variable_is_passed_on_and_not_written():
    secrets = {"MINE": TOKEN, "WANDB_API_KEY": "f" * 40, "https_proxy": "http://me:secret@proxy:3128"}
    settings = {
        "MAX_TOKEN": "9",
        "STOP_TOKEN": "</s>",
        "METRIC_KEY": "eval_accuracy",
        "OPENAI_API_KEY": "EMPTY",
    }
    made = draft({"runtime.env": secrets | settings})
    assert (made.secrets, made.plan.runtime.pass_env) == (secrets, list(secrets))
    assert made.plan.runtime.env == settings
    assert TOKEN not in made.script + repr(made)


@pytest.mark.parametrize(
    ("given", "severities"),
    [
        ({"command": ["train.py", f"--token={TOKEN}"]}, ["error"]),
        ({"command": ["train.py", "--key", "0a1b" * 10]}, ["error"]),
        ({"runtime.setup": "export COMET_API_KEY=" + "f" * 25}, ["error"]),
        ({"runtime.packages": ["git+https://me:secret@example.org/x.git"]}, ["warning"]),
        ({"command": ["train.py", "--pad_token", "reserved_special_token_0"]}, []),
        ({"command": ["train.py", "trainer.monitor_key=validation_accuracy"]}, []),
        ({"command": ["train.py", "--data", "/scratch/datasets/pile/train"]}, []),
        ({"command": ["train.py", "--cache-key", "9f" * 32, f"/cache/hf_{'9f' * 20}"]}, []),
        ({"runtime.setup": "export HF_TOKEN=$(cat ~/.token) SORT_KEY=length_then_difficulty"}, []),
    ],
)
def test_only_a_known_credential_is_refused(given, severities, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0a1b" * 10)
    monkeypatch.setenv("S3_KEY", "datasets/pile/train")
    findings = list(check_credentials(draft(given)))
    assert [finding.severity for finding in findings] == severities
    assert TOKEN not in str(findings)


def test_a_message_hides_what_looks_like_a_key_and_no_setting(monkeypatch):
    monkeypatch.setenv("S3_KEY", "datasets/pile/train_shuffled")
    settings = (
        "--pad_token reserved_special_token_0 monitor_key=validation_accuracy datasets/pile/train_shuffled"
    )
    assert redact(settings) == settings
    keys = f"--resume --wandb_key {'d4' * 20} MY_SECRET={'Qx' * 12} https://me:secret@example.org"
    assert redact(keys) == "--resume --wandb_key [hidden] MY_SECRET=[hidden] https://[hidden]@example.org"
