"""torchrun, accelerate, deepspeed and their like: their own flags, apart from the program that they start."""

import re
from dataclasses import dataclass, replace

from clusterq.sbatch.shell.model import UNKNOWN_MARK, Command, Word
from clusterq.sbatch.shell.wrappers import PYTHON

# It launches only with the word `launch` after it.
_ACCELERATE_CLI = "accelerate's command line"
_PROGRAMS = {
    "torchrun": "torchrun",
    "accelerate": _ACCELERATE_CLI,
    "accelerate-launch": "accelerate",
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.accelerate_cli": _ACCELERATE_CLI,
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
# These start torchrun after the word `run`.
_WITH_RUN = ("tune", "fabric")
_SWITCH = re.compile(
    r"m|q|module|standalone|no-python|run-path|use-.*|multi-gpu|cpu|tpu|quiet|debug|same-network"
    r"|enable-cpu-affinity|no-local-rank|no-ssh(-check)?|force-multi|virtual-local-rank"
    r"|bind-cores-to-rank|save-pid|dynamo-use-(fullgraph|regional-compilation)|downcast-bf16"
)
_FABRIC_FLAGS = re.compile(r"--(devices|num[-_]nodes|node[-_]rank|main[-_]address|main[-_]port)(=.*)?")
# Under torchrun's names.
_SAME_AS = {
    "num-machines": "nnodes",
    "num-nodes": "nnodes",
    "machine-rank": "node-rank",
    "num-gpus": "nproc-per-node",
    "nproc": "nproc-per-node",
    "nnode": "nnodes",
    "main-process-ip": "master-addr",
    "main-process-port": "master-port",
    "main-address": "master-addr",
    "main-port": "master-port",
    "devices": "nproc-per-node",
    "m": "module",
}


@dataclass(frozen=True)
class LauncherCall:
    """This is one call of a launcher, with its flags under torchrun's names."""

    tool: str
    flags: dict[str, Word]
    program: tuple[Word, ...]
    command: Command
    # False if some of its flags are hidden in a variable.
    is_clear: bool

    def flag(self, name: str) -> str:
        return self.flags[name].text if name in self.flags else ""

    @property
    def ignores_node_rank(self) -> bool:
        """Tell whether the rendezvous hands out the node ranks itself, as all but the static one do."""
        backend = self.flag("rdzv-backend")
        if not backend and (in_conf := re.search(r"rdzv_backend=(\w+)", self.flag("rdzv-conf"))):
            backend = in_conf[1]
        return backend not in ("", "static")


def find_launcher(command: Command) -> LauncherCall | None:
    return launcher_in(command.program, command)


def launcher_in(program: tuple[Word, ...], command: Command) -> LauncherCall | None:
    """Read these words of a command as a launcher, whether it is called by name, as a module or as a file."""
    if program and PYTHON.fullmatch(program[0].basename):
        program = _after_python_options(program[1:])
    if not program:
        return None
    first, words = program[0], program[1:]
    if first.basename in _WITH_RUN and words and words[0].text == "run":
        return _launcher_with_run(f"{first.basename} run", words[1:], command)
    if first.text in ("-m", "--module") and words:
        tool, words = _MODULES.get(words[0].text), words[1:]
    elif first.text.startswith("-m"):
        tool = _MODULES.get(first.text.removeprefix("-m"))
    else:
        tool = _PROGRAMS.get(first.basename)
    if tool == _ACCELERATE_CLI:
        if not words or words[0].text != "launch":
            return None
        tool, words = "accelerate", words[1:]
    return read_launcher(tool, words, command) if tool else None


def _launcher_with_run(tool: str, words: tuple[Word, ...], command: Command) -> LauncherCall | None:
    launcher = read_launcher(tool, words, command)
    if tool == "tune run":
        # Without any of torchrun's flags, it runs the recipe in its own process.
        return launcher if launcher.flags else None
    # fabric takes its flags after the program too.
    flags = dict(launcher.flags)
    for index, word in enumerate(launcher.program):
        if _FABRIC_FLAGS.fullmatch(word.text):
            flags |= read_launcher(tool, launcher.program[index : index + 2], command).flags
    is_clear = launcher.is_clear and not any(
        UNKNOWN_MARK.fullmatch(word.text) for word in launcher.program[1:] if word not in flags.values()
    )
    return replace(launcher, flags=flags, is_clear=is_clear)


def _after_python_options(words: tuple[Word, ...]) -> tuple[Word, ...]:
    index = 0
    while index < len(words):
        text = words[index].text
        is_option = text.startswith("-") and not text.startswith(("-m", "-c"))
        if not is_option and not UNKNOWN_MARK.fullmatch(text):
            break
        index += 2 if text in ("-W", "-X") else 1
    return words[index:]


def read_launcher(tool: str, words: tuple[Word, ...], command: Command) -> LauncherCall:
    """Split the words after a launcher's name into its flags and its program."""
    flags: dict[str, Word] = {}
    index, is_clear = 0, True
    while index < len(words):
        word = words[index]
        if UNKNOWN_MARK.fullmatch(word.text):
            is_clear = False
        elif not word.text.startswith("-"):
            break
        index += 1
        if word.text == "--":
            break
        if not word.text.startswith("-"):
            continue
        written, equals, _ = word.text.partition("=")
        name = written.lstrip("-").replace("_", "-")
        value = word[len(written) + 1 :]
        if not equals and not _SWITCH.fullmatch(name) and index < len(words):
            value = words[index]
            index += 1
        flags[_SAME_AS.get(name, name)] = value
    return LauncherCall(tool, flags, words[index:], command, is_clear)
