"""Works out how a job's shell text has to change, so that it does what it would do without the hooks.

- A file that it sources, starts by its path, or reads by `<` comes from the copy.
- It reads its own PYTHONPATH, without the hooks, and whatever it sets gets them back in front.
- In a frozen script, BASH_SOURCE names the original.

Text with none of these is left alone. No line is added, so errors keep their numbers.
"""

import re
import zlib
from collections.abc import Iterator

from tree_sitter import Node

from clusterq.plan.script.shell import quote
from clusterq.runs.code.in_job.clusterq_frozen.edits import Edit, edited
from clusterq.sbatch.shell.model import TooComplex, Word
from clusterq.sbatch.shell.syntax import Code, syntax_error

_TOOLS = "$CLUSTERQ_CODE/.clusterq"
# In a subshell, this takes the hooks out of PYTHONPATH and puts them into $clusterq_hooks.
_SPLIT = f'{{ set +x; }} 2> /dev/null; . "{_TOOLS}/split-path.sh"'
_OF_INTEREST = re.compile(r"PYTHONPATH|BASH_SOURCE|<|\.(sh|py)\b|(^|[\s;&|({])(source|\.)\s", re.MULTILINE)
_ENVIRONMENT_SCRIPT = re.compile(r"""(^|/bin/)activate(?![\w.-])|/conda\.sh|^["']?/etc/|/\.bashrc""")
_ASSIGNMENT = re.compile(r"""(?<![^\s;(&|,="'])PYTHONPATH=""")
_NO_VALUE = re.compile(r"""(""|'')?(\s|;|$)""")
# One line of names, variables and quotes that is no device, pattern or process substitution.
_PLAIN_FILE = re.compile(r"""(?!["']?/dev/|.*PYTHONPATH)([\w./~$@%+,:=-]|\$\{\w+\}|"[^"\n\\]*"|'[^'\n]*')+""")
_STARTS_SCRIPT = re.compile(r"""sh|dash|.*/.*\.(sh|py)["']?""")
_TEXT_ONLY = ("comment", "raw_string", "ansi_c_string", "heredoc_body")


def shell_edits(text: str, original: str = "") -> list[Edit]:
    """Return the edits. `original` is the text's absolute path, if it is a script of its own."""
    if not _OF_INTEREST.search(text):
        return []
    try:
        code = Code(Word(text))
    except TooComplex:
        return _bash_source_edits(text, original, None)
    own_name = _bash_source_edits(text, original, code)
    edits = [*own_name, *_start_edits(code), *_source_edits(code), *_python_path_edits(code)]
    edits += _input_edits(code, edits)
    # Bash has the last word on whether the grammar read the text rightly.
    if edits != own_name and syntax_error(edited(text, edits)):
        return own_name
    return edits


def _context(code: Code, position: int) -> Node | None:
    """Return the string, comment or here-document that holds a position, if any does."""
    node = code.root.descendant_for_byte_range(position, position + 1)
    while node and node.type not in (*_TEXT_ONLY, "string", "command_substitution"):
        node = node.parent
    return node if node and node.type != "command_substitution" else None


def _is_expanded(code: Code, position: int) -> bool:
    context = _context(code, position)
    return code.source.text[position - 1 : position] != "\\" and (not context or context.type == "string")


def _bash_source_edits(text: str, original: str, code: Code | None) -> list[Edit]:
    # Each script has a variable of its own, since its functions may be called from another.
    variable = f"clusterq_source_{zlib.crc32(original.encode(errors='replace')):08x}"
    edits = []
    for match in re.finditer(r"\$(?:\{#?)?(BASH_SOURCE)\b", text) if original else ():
        if not code or _is_expanded(code, match.start()):
            edits.append((match.start(1), match.end(1), variable))
    if not edits:
        return []
    # A script that is run, and not sourced, goes by the name that it was started with.
    is_run = f'[ "${{clusterq_main-}}" = {quote(original.rpartition("/")[2])} ]'
    name = f"{variable}={quote(original)}; ! {is_run} || {variable}=$0"
    return [(0, 0, f"{{ {name}; }} 2> /dev/null; "), *edits]


def _start_edits(code: Code) -> Iterator[Edit]:
    """Put start-script.sh before a script's name. It expands to nothing in a job whose files have not changed."""
    for node in code.nodes():
        name = node.child_by_field_name("name") if node.type == "command" else None
        if name and not node.has_error and _STARTS_SCRIPT.fullmatch(code.text(name)):
            starter = f'${{CLUSTERQ_CODE_EDITED+bash -p "{_TOOLS}/start-script.sh"}} '
            yield name.start_byte, name.start_byte, starter


def _source_edits(code: Code) -> Iterator[Edit]:
    for node in code.nodes():
        name = node.child_by_field_name("name") if node.type == "command" else None
        if not name or code.text(name) not in ("source", "."):
            continue
        file = node.child_by_field_name("argument")
        if not file or file.type == "process_substitution" or node.has_error:
            continue
        word = code.text(file)
        if _is_whole_word(code, file) and not word.startswith("-") and not _ENVIRONMENT_SCRIPT.search(word):
            yield file.start_byte, file.start_byte, f'"$(bash -p "{_TOOLS}/find-script.sh" '
            yield file.end_byte, file.end_byte, ')"'


def _input_edits(code: Code, others: list[Edit]) -> list[Edit]:
    """Return the edits of each `< FILE`. It costs nothing in a job whose files have not changed."""
    edits = []
    for node in code.nodes():
        file = node.child_by_field_name("destination") if node.type == "file_redirect" else None
        if not file or node.has_error or not any(child.type == "<" for child in node.children):
            continue
        start, end = file.start_byte, file.end_byte
        word = code.source.text[start:end]
        if not _PLAIN_FILE.fullmatch(word) or not _is_whole_word(code, file):
            continue
        # The word stands twice, so it has to take along the edits that it has.
        inner = [(first - start, last - start, new) for first, last, new in others if start <= first < end]
        found = f'"$(bash -p "{_TOOLS}/find-input.sh" {edited(word, inner)})"'
        edits.append((start, start, "${CLUSTERQ_CODE_EDITED-"))
        edits.append((end, end, f"}}${{CLUSTERQ_CODE_EDITED+{found}}}"))
    return edits


def _is_whole_word(code: Code, node: Node) -> bool:
    # The grammar ends a word at a backquote.
    return code.source.text[node.end_byte : node.end_byte + 1] in " \t\n;&|)"


def _python_path_edits(code: Code) -> Iterator[Edit]:
    text = code.source.text
    if "PYTHONPATH" not in text:
        return
    for match in _ASSIGNMENT.finditer(text):
        context = _context(code, match.start())
        if context and context.type != "string" and not _is_shell_argument(code, context):
            continue
        is_quoted = bool(context and context.type == "string")
        has_value = not _NO_VALUE.match(text, match.end()) and not (is_quoted and text[match.end()] == '"')
        if has_value or not context:
            yield match.end(), match.end(), _hooks(is_quoted=is_quoted, has_value=has_value)
    for match in re.finditer(r"(?m)(?<![^\s;(])unset +PYTHONPATH(?= *([;)&]|$))", text):
        if not _context(code, match.start()):
            yield match.start(), match.end(), "PYTHONPATH=" + _hooks(is_quoted=False, has_value=False)
    for match in re.finditer(r"""(?<![^\s;(]): +(?="?\$\{PYTHONPATH:?=)""", text):
        if not _context(code, match.start()):
            yield match.start(), match.end(), "PYTHONPATH=" + _hooks(is_quoted=False, has_value=True)
    for start, end in _reads_of_python_path(code):
        yield start, start, f'$({_SPLIT}; printf %s "'
        yield end, end, '")'


def _is_shell_argument(code: Code, node: Node) -> bool:
    """Tell whether this is the quoted text in `bash -c '...'`."""
    before = code.source.text[max(node.start_byte - 20, 0) : node.start_byte]
    return node.type == "raw_string" and bool(re.search(r"sh -[a-z]*c\s+$", before))


def _hooks(*, is_quoted: bool, has_value: bool) -> str:
    hooks = "$clusterq_hooks" if has_value else "${clusterq_hooks%:}"
    expansion = f'$({_SPLIT}; printf %s "{hooks}")'
    return expansion if is_quoted else f'"{expansion}"'


def _reads_of_python_path(code: Code) -> Iterator[tuple[int, int]]:
    """Yield the span of each expansion, but not of one inside another."""
    end = 0
    for match in re.finditer(r"\$\{?PYTHONPATH\b", code.source.text):
        start = match.start()
        if start < end or not _is_expanded(code, start):
            continue
        node = code.root.descendant_for_byte_range(start, match.end())
        if "{" not in match[0]:
            end = match.end()
        elif node and node.type == "expansion" and node.start_byte == start:
            end = node.end_byte
        else:
            continue
        yield start, end
