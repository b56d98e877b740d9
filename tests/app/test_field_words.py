"""The form names its fields where the command line names flags."""

import ast
import re

import pytest
import typer

from clusterq.app.launch.field_words import FieldWords
from clusterq.app.launch.fields import plan_fields
from clusterq.app.launch.form import PlanForm
from clusterq.base.findings import Finding
from clusterq.cli.main import cli
from support.cluster import REPOSITORY

# Whatever a plan passes through on its way to the queue.
SOURCES = [
    *("tui/clusterq/services/sweeps/checking.py", "tui/clusterq/services/chains/linking.py"),
    *("tui/clusterq/plan", "tui/clusterq/preflight", "tui/clusterq/workloads", "payload/clusterq_ptq/spec"),
    *(
        f"tui/clusterq/services/{name}.py"
        for name in ("planning", "gpu_shape", "export_folders", "job_replace")
    ),
]
# These write shell, or read the command line itself.
NOT_FOR_THE_FORM = re.compile(r"plan/(script|launchers)/|plan/(flag_values|arguments|stages)\.py")
NOT_SENTENCES = (
    "To run a program, put it after two dashes",
    "Give --model, --gpus or a plan",
    "torchrun -m",
    "(?",
)


def sentences():
    """Every text with words in those files, with X for what an f-string fills in."""
    for source in SOURCES:
        root = REPOSITORY / source
        for path in [root] if root.is_file() else root.rglob("*.py"):
            if NOT_FOR_THE_FORM.search(str(path)):
                continue
            skipped = set()
            for node in ast.walk(ast.parse(path.read_text())):
                text = ""
                if isinstance(node, ast.Expr):
                    skipped.add(node.value if isinstance(node.value, ast.Constant) else None)
                elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Flag":
                    skipped.update(node.args[:3])
                elif isinstance(node, ast.JoinedStr):
                    skipped.update(node.values)
                    text = "".join(
                        part.value if isinstance(part, ast.Constant) else "name" for part in node.values
                    )
                elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
                    text = node.value
                if " " in text and "\n" not in text and not text.startswith(NOT_SENTENCES):
                    yield text


def test_no_sentence_of_any_check_is_left_with_a_flag():
    commands = typer.main.get_command(cli).commands
    flags = {"--"}
    for parameter in (*commands["submit"].params, *commands["resubmit"].params):
        flags.update(word for word in (*parameter.opts, *parameter.secondary_opts) if word.startswith("-"))
    words, reworded, left = FieldWords(PlanForm("command")), 0, []
    for sentence in sentences():
        said = words.text(sentence)
        reworded += said != sentence
        outside_commands = re.sub(r"`[^`]*`|bash -c", "", said)
        if flags & set(re.findall(r"(?<![\w-])-[\w-]+(?![\w=-])", outside_commands)):
            left.append(said)
    assert not left
    assert reworded > 120


@pytest.mark.parametrize(
    ("workload", "text", "said"),
    [
        ("command", "Use -t 04:00:00, or -p all.", "Use “Time limit” 04:00:00, or “Partition” all."),
        ("command", "Use -t 1:00 with --requeue.", "Use “Time limit” 1:00 with “Requeue” on."),
        ("command", "use --set gpu_request=gres.", "use “GPU request” gres."),
        ("command", "resources.mem must be a size.", "“Memory” must be a size."),
        (
            "command",
            "Put it in --setup, or write -- bash -c '...'.",
            "Put it in “Setup”, or make “Command” bash -c '...'.",
        ),
        (
            "command",
            "Run `clusterq fetch x --revision y` on /a/runtime.env.",
            "Run `clusterq fetch x --revision y` on /a/runtime.env.",
        ),
        ("quantize", "With --no-eval, --model is", "With “Eval” off, “Model” is"),
        ("serve", "Give --model x.", "Give “Export” x."),
    ],
)
def test_the_words(workload, text, said):
    assert FieldWords(PlanForm(workload)).text(text) == said


def test_the_users_own_flags_stay_in_a_message():
    words = FieldWords(PlanForm("command", {"command": "torchrun --nproc-per-node 2 t.py"}))
    found = words.finding(Finding("nested", "error", "--nproc-per-node is 2.", "Use --nproc-per-node."))
    assert (found.message, found.fix) == ("--nproc-per-node is 2.", "Use “Ranks per node”.")
    assert words.named == {"launch.nproc_per_node"}


def test_a_plan_that_is_edited_as_text_gets_its_keys():
    said = FieldWords(PlanForm("command"), as_keys=True).text("Use -t 1:00 with --requeue.")
    assert said == "Use “resources.time” 1:00 with “requeue.enabled” = true."


def test_every_label_fits_its_column():
    assert [field.label for field in plan_fields().values() if len(field.label) > 17] == []
