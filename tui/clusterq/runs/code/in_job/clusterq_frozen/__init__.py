"""Lets a job read the frozen copy of its code under the original paths.

No path changes: `__file__`, `sys.path`, the arguments and the working folder are what they would be without
clusterq, so outputs, ignored files and data are where they always were. Only the content of a frozen file comes
from the copy.

Only built-in modules are imported here: any other would take the place of a user's module of the same name.
"""
