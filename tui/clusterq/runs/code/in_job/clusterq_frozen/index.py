"""The list of a copy's files. It is a row of fields that end in NUL, each of which starts with a letter below."""

# In the folder of the hook.
FILE = "index"
ROOTS = "roots"
SCRIPTS = "scripts"

# A tree starts with the name of its copy and the path of its original.
TREE = "T"
ROOT = "R"
END = "."

# Then come its files, by kind.
CODE = "C"
# This also stands for code that the job's own shell may rewrite.
UNTRACKED_CODE = "c"
SETTINGS = "S"
# Any other file that the command names.
INPUT = "I"
UNTRACKED_INPUT = "i"
# Any other file. It is frozen for a program that finds it through `__file__`.
RESOURCE = "r"
