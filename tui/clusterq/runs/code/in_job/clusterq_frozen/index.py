"""The list of a copy's files. It is a row of fields that end in NUL, each of which starts with a letter below."""

# In the folder of the hook.
FILE = "index"
ROOTS = "roots"
FOLDERS = "folders"
SCRIPTS = "scripts"
CHECKSUMS = "checksums"
# In the run directory.
EDITED = "edited"
# There, of each list of files that had changed. Each path ends in NUL.
CHANGES_SUFFIX = ".changed"

# A tree starts with the name of its copy and the path of its original.
TREE = "T"
ROOT = "R"
END = "."

# Then come its files, by kind, each after its size.
SIZE = "="
CODE = "C"
# This also stands for code that the job's own shell may rewrite.
UNTRACKED_CODE = "c"
SETTINGS = "S"
# Any other file that the command names.
INPUT = "I"
UNTRACKED_INPUT = "i"
# Any other file.
DATA = "D"
UNTRACKED_DATA = "d"

# A pattern, `conf/*.yaml` or `conf/**.yaml`, of files that the job is not to find if they are added later.
# The second form holds for the folders that are added there, too.
CLOSED = "*"
# A folder or file that such a pattern would take for an added one, but which was there.
PRESENT = "P"
# A file that the job's shell is to write.
OUTPUT = "O"
