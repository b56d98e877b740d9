"""What a job's description tells of the code that it runs: where it is, and which files it names."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from clusterq.plan.environments import active_prefix, conda_environments, is_environment, prefix_of
from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.program import with_interpreter
from clusterq.plan.recipe_file import imports_of
from clusterq.plan.script.environment import setup
from clusterq.runs.code import kinds

# The option under which a file counts as named if a shell sends output to it.
REDIRECTED = "--output"
_SHELL_WORD = re.compile(r""">+|[^\s"'`;|&()<>]+""")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_MOST_SHELL_BYTES = 256 * 1024
_MOST_SCRIPTS_READ = 20
_STARTS_PYTHON = re.compile(r"(.*/)?(python[\d.]*|torchrun|accelerate|deepspeed|uv|pytest)")
_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
_CHOOSES_VERSION = re.compile(
    r"\bgit(?: +-[Cc] +\S+)* +(checkout|switch|pull|reset|restore|stash|apply|merge|rebase|cherry-pick|am)\b"
)
_EDITS_IN_PLACE = re.compile(r"\b(sed|perl) [^\n|;]*(-[a-zA-Z]*i\b|--in-place)|\bpatch +[-<]")
# `${PYTHONPATH:+:$PYTHONPATH}` gives a sound path whether or not a hook is in the variable.
_EXTENDS_PYTHON_PATH = re.compile(r"\$\{PYTHONPATH:?\+:?\$\{?PYTHONPATH\}?:?\}")
_READS_PYTHON_PATH = re.compile(r"\$\{?PYTHONPATH\b|-v +PYTHONPATH\b")
# Folders of the system and of installed packages. What lies there is no code of the user's.
_INSTALLED = re.compile(r"/(usr|bin|sbin|lib|lib64|etc|proc|sys|dev)/|.*/(site|dist)-packages/")


@dataclass
class CodeRequest:
    """The jobs of one submit, as far as they concern code. Paths are absolute, and no folder in them is a link."""

    workdirs: list[str] = field(default_factory=list)
    # The files that the jobs name, each with its option, which is empty for a positional argument.
    named: dict[str, str] = field(default_factory=dict)
    # Those among them that are run.
    programs: list[str] = field(default_factory=list)
    # Files that are frozen by themselves, with no other code.
    recipes: list[str] = field(default_factory=list)
    # What these jobs, or those before them, are to write. An old version that lies there is not frozen.
    outputs: set[str] = field(default_factory=set)
    import_folders: list[str] = field(default_factory=list)
    environments: list[Path] = field(default_factory=list)
    # Folders by the names that the jobs know them by, which may be the only ones that an image has.
    spellings: list[str] = field(default_factory=list)
    starts_python: bool = False
    # A job's shell names one, or it is a command, which may start anything.
    runs_shell_scripts: bool = False
    # All the shell that the jobs run, without comments.
    shell: str = ""
    # The shell that is no file of a tree, as it was written.
    inline_shell: set[str] = field(default_factory=set)
    _seen: set[tuple[str, ...]] = field(default_factory=set)

    @property
    def version_command(self) -> str:
        """Return the git command with which a job picks its own version of the code, if it has one."""
        match = _CHOOSES_VERSION.search(self.shell)
        return f"git {match[1]}" if match else ""

    @property
    def edits_files(self) -> bool:
        return bool(_EDITS_IN_PLACE.search(self.shell))

    @property
    def minds_empty_python_path(self) -> bool:
        """Tell whether the shell would do otherwise with a hook in PYTHONPATH than with nothing."""
        return bool(_READS_PYTHON_PATH.search(_EXTENDS_PYTHON_PATH.sub("", self.shell)))

    def add_plan(self, plan: Plan) -> None:
        runtime, workdir = plan.runtime, plan.launch.workdir or os.getcwd()
        if not (plan.command or plan.body):
            recipe = plan.quantize.recipe if plan.quantize else None
            if recipe and is_local(recipe):
                self._add_recipe(recipe, workdir)
            return
        python_path = runtime.env.get("PYTHONPATH", "" if runtime.image else os.environ.get("PYTHONPATH", ""))
        self.add_place(workdir, python_path, environment_of(plan))
        self.add_inline_shell(setup(runtime), workdir)
        self.add_inline_shell(plan.body or "", workdir)
        self.add_command(with_interpreter(plan.command), workdir)
        self.runs_shell_scripts |= bool(plan.command)
        self.add_command(plan.launch.launcher_flags, workdir)

    def _add_recipe(self, path: str, workdir: str) -> None:
        """Add a recipe, and the files that it imports by their paths, with or without a suffix."""
        if not os.path.isfile(path) or _real_place(path) in self.recipes or _INSTALLED.match(path):
            return
        self.recipes.append(_real_place(path))
        self.named[_real_place(path)] = "--recipe"
        self.spellings.append(os.path.dirname(path))
        for target in imports_of(Path(path)):
            for folder, suffix in product((workdir, os.path.dirname(path)), ("", ".yaml", ".yml")):
                self._add_recipe(_expanded(target + suffix, folder), workdir)

    def add_place(self, workdir: str, python_path: str, environment: Path | None) -> None:
        if not self._is_new("place", workdir, python_path, str(environment)):
            return
        self.workdirs.append(os.path.realpath(workdir))
        self.spellings.append(workdir)
        for entry in filter(None, python_path.split(":")):
            folder = os.path.realpath(os.path.join(workdir, entry))
            is_ours = folder.endswith(("/clusterq_agent/hook", "/.clusterq"))
            if os.path.isdir(folder) and not is_ours and not _INSTALLED.match(f"{folder}/"):
                self.import_folders.append(folder)
        if environment:
            self.environments.append(environment)

    def add_command(self, words: Sequence[str], workdir: str) -> None:
        for position, word in enumerate(words):
            before = words[position - 1] if position else ""
            if re.fullmatch(r"-[a-z]*c", before) and any(map(_SHELL.fullmatch, words[:position])):
                self.add_inline_shell(word, workdir)
            else:
                self._add_word(word, before, workdir, is_first=position == 0)

    def add_inline_shell(self, text: str, workdir: str) -> None:
        self.inline_shell.add(text)
        self.add_shell(text, workdir)

    def add_shell(self, text: str, workdir: str) -> None:
        if not text.strip() or not self._is_new("shell", text, workdir):
            return
        text = _COMMENT.sub("", text)
        self.shell += f"{text}\n"
        before = ""
        for word in _SHELL_WORD.findall(text):
            self.runs_shell_scripts |= word.endswith(kinds.SHELL_SUFFIXES) or word == "bash"
            if word.endswith("/bin/activate"):
                self.environments.append(Path(workdir, os.path.expanduser(word)).parent.parent)
            elif before == "cd" and os.path.isdir(folder := _expanded(word, workdir)):
                workdir = folder
                self.add_place(workdir, "", None)
            elif before.startswith(">") or before == "tee":
                self._add_word(word, REDIRECTED, workdir, is_first=False)
            else:
                self._add_word(word, before, workdir, is_first=word.startswith("./"))
            before = word

    def _add_word(self, word: str, before: str, workdir: str, *, is_first: bool) -> None:
        if _STARTS_PYTHON.fullmatch(word):
            self.starts_python = True
            return
        option = before if before.startswith("-") and "=" not in before else ""
        if not self._is_new("word", word, option, workdir):
            return
        name, equals, value = word.partition("=")
        # argparse reads further arguments from @FILE.
        spellings = [(option, word.removeprefix("@"))]
        if equals:
            spellings.append((name, value))
        for option, text in spellings:
            path = _expanded(text, workdir)
            if os.path.isfile(path):
                self._add_file(
                    _real_place(path), option, workdir, is_run=is_first or bool(_SHELL.fullmatch(before))
                )
                self.spellings.append(os.path.dirname(path))

    def _add_file(self, path: str, option: str, workdir: str, *, is_run: bool) -> None:
        folder = Path(path).parent
        is_in_environment = folder.name == "bin" and is_environment(folder.parent)
        if _INSTALLED.match(path) or is_in_environment:
            return
        # A file that is named as an output anywhere is one.
        if not kinds.names_output(self.named.get(path, "")):
            self.named[path] = option
        if path in self.programs or not (is_run or kinds.is_code(path)):
            return
        self.programs.append(path)
        if os.path.islink(path):
            # Python looks for a script's modules beside the file that the link leads to.
            self.programs.append(os.path.realpath(path))
        if len(self.programs) <= _MOST_SCRIPTS_READ:
            with suppress(OSError), open(path, "rb") as file:
                text = os.fsdecode(file.read(_MOST_SHELL_BYTES))
                if is_shell_script(path, text):
                    self.runs_shell_scripts = True
                    self.add_shell(text, workdir)

    def _is_new(self, *key: str) -> bool:
        """Tell whether this is met for the first time. The thousand jobs of a sweep say nearly the same."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def request_of(plans: Iterable[Plan]) -> CodeRequest:
    request = CodeRequest()
    for plan in plans:
        request.add_plan(plan)
    return request


def environment_of(plan: Plan) -> Path | None:
    """Return the folder of the job's Python environment, where it can be told before the job runs."""
    runtime = plan.runtime
    if runtime.conda and not is_local(runtime.conda):
        for folder in conda_environments():
            if folder.name == runtime.conda:
                return folder
    return prefix_of(runtime) if runtime.is_chosen else active_prefix()


def is_shell_script(path: str, text: str) -> bool:
    return path.endswith(kinds.SHELL_SUFFIXES) or bool(re.match(r"#!.*\b(ba|da)?sh\b", text))


def _expanded(word: str, workdir: str) -> str:
    word = re.sub(r"^\$\{?HOME\}?(?=/)", "~", word.replace("\0", ""))
    return os.path.normpath(os.path.join(workdir, os.path.expanduser(word)))


def _real_place(path: str) -> str:
    """Resolve the links among a file's folders. The file itself may stay a link."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
