"""What the job's shell asks of this package. It runs in a Python of its own, and so may import what it likes."""

import os
import re
import shutil
import signal
import sys

from . import changes, edits, index
from .files import FrozenFiles
from .other_programs import changed_arguments, compare_for_shell, prepare_for_shell, run_with_frozen_arguments
from .places import is_there

_PYTHON = re.compile(r"python[\d.]*")
# With these, Python reads no sitecustomize from PYTHONPATH.
_ISOLATING = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
_SHELL_TEXT_SWITCH = re.compile(r"-[a-z]*c")
_BODY_START = "\nset +euo pipefail\n"
# The lines that source these two stand around the set-up.
_SETUP = re.compile(r'/before-setup\.sh"\n(.*?)(\n[^\n]*/after-setup\.sh"\n.*)', re.DOTALL)
# The shell stops the job at this status. Any other means that there is no usable python3 to ask.
_FAILED = 3


def _interpreter_of(files: FrozenFiles, program: str) -> "list[str]":
    """Return the words of a program's #! line, without `env`."""
    path = program if "/" in program else shutil.which(program) or program
    try:
        with open(files.changed_at(path) or path, "rb") as file:
            line = os.fsdecode(file.readline(256))
    except OSError:
        return []
    return re.sub(r"^\s*\S*/env\s+(-S\s+)?", "", line[2:]).split() if line.startswith("#!") else []


def _has_hooked_python(words: "list[str]") -> bool:
    for position, word in enumerate(words):
        if _PYTHON.fullmatch(os.path.basename(word)):
            for switch in words[position + 1 :]:
                if not switch.startswith("-") or switch in ("-m", "-c"):
                    break
                if _ISOLATING.fullmatch(switch):
                    return False
            return True
    return os.path.basename(words[0]) == "uv"


def _prepared_script(code: str, files: FrozenFiles, path: str) -> "str | None":
    copy = files.code_at(path)
    for kind in (index.CODE, index.UNTRACKED_CODE) if copy else ():
        prepared = f"{code}/.clusterq/{index.SCRIPTS}/{kind}{str(copy)[len(code) :]}"
        if is_there(prepared):
            return prepared
    return None


def _prepared_text(code: str, text: str) -> str:
    has_changed_files = is_there(f"{os.path.dirname(code)}/{index.EDITED}/names")
    return edits.prepared(f"{code}/.clusterq", text, has_changed_files)


def _with_frozen_shell(code: str, files: FrozenFiles, words: "list[str]") -> "list[str]":
    """Prepare the text of a shell that the command starts. Bash's own hook sees to Bash's script files."""
    for position, word in enumerate(words[1:], 1):
        before, after = words[:position], words[position + 1 :]
        if _SHELL_TEXT_SWITCH.fullmatch(before[-1]):
            return [*before, _prepared_text(code, word) or word, *after]
        if not word.startswith("-"):
            script = _prepared_script(code, files, word)
            if os.path.basename(words[0]) == "bash" or not script:
                break
            return [
                *before,
                "-c",
                'clusterq_text=$(cat "$1"); shift; eval "$clusterq_text"',
                word,
                script,
                *after,
            ]
    return words


def frozen_command(code: str, words: "list[str]") -> "tuple[list[str], bool]":
    """Return the command that a task is to run, and whether it may write files without leaving a mark."""
    files = FrozenFiles(code)
    interpreter = _interpreter_of(files, words[0])
    if not interpreter and words[0].endswith(".sh") and files.changed_at(words[0]):
        # A shell runs a script without a #! line itself.
        interpreter = ["bash"]
    is_plain_shell = bool(interpreter) and os.path.basename(interpreter[0]) in ("sh", "dash")
    if interpreter and "/" in words[0] and (is_plain_shell or files.changed_at(words[0])):
        # The kernel would read the live file's first line, and the file may be gone.
        words, interpreter = interpreter + words, []
    if os.path.basename(words[0]) == "env":
        hook = f"PYTHONPATH={code}/.clusterq:"
        words = [re.sub(r"^PYTHONPATH=(?=.)", lambda _: hook, word) for word in words]
    is_shell = os.path.basename(words[0]) in ("bash", "sh", "dash")
    if not is_shell and _has_hooked_python(interpreter + words):
        if os.environ.get("SLURM_PROCID", "0") == "0":
            edited = [path for path in files.changed_paths() if files.changed_at(path)]
            changes.record_at_start(os.path.dirname(code), edited, is_python=True)
        return words, False
    os.environ["CLUSTERQ_CODE_SHELL"] = "1"
    prepare_for_shell(code, files)
    if is_shell:
        words = _with_frozen_shell(code, files, words)
    if changed_arguments(files, words):
        words = [sys.executable, "-I", "-S", f"{code}/.clusterq/ask.py", "run", *words]
    return words, True


def frozen_batch_text(code: str, script: str, is_body: bool) -> str:
    """Return the text to run in place of a batch script or its body, or nothing if it will do as it is."""
    with open(script, "rb") as file:
        text = os.fsdecode(file.read())
    prepare_for_shell(code, FrozenFiles(code))
    prepared = _prepared_text(code, text.partition(_BODY_START)[2] if is_body else text)
    return _BODY_START + prepared if is_body and prepared else prepared


def text_from_setup_on(code: str, script: str) -> str:
    """Return the rest of a batch script with its set-up prepared, or nothing if no frozen file has changed."""
    with open(script, "rb") as file:
        found = _SETUP.search(os.fsdecode(file.read()))
    if not found or not compare_for_shell(code, FrozenFiles(code)):
        return ""
    setup, rest = found.groups()
    return (_prepared_text(code, setup) or setup) + rest


def main(question: str, *arguments: str) -> int:
    code = os.environ["CLUSTERQ_CODE"]
    try:
        if question == "run":
            return run_with_frozen_arguments(code, list(arguments))
        if question == "start":
            _become(frozen_command(code, list(arguments))[0])
        sys.stdout.buffer.write(os.fsencode(_answer(code, question, arguments)))
    except (OSError, ValueError, RuntimeError) as error:
        sys.stderr.write(f"clusterq: error: cannot read the job's frozen code: {error}\n")
        return _FAILED
    return 0


def _become(words: "list[str]") -> None:
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(words[0], words)


def _answer(code: str, question: str, arguments: "tuple[str, ...]") -> str:
    if question == "input":
        return FrozenFiles(code).changed_at(arguments[0]) or arguments[0]
    if question == "setup":
        return text_from_setup_on(code, arguments[0])
    if question == "command":
        words, has_shell = frozen_command(code, list(arguments))
        return "".join(f"{field}\0" for field in ["shell" if has_shell else "python", *words])
    return frozen_batch_text(code, arguments[0], question == "body")
