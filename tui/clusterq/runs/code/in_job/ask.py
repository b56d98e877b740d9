"""The job's shell runs this: `ask.py command|run|start WORDS`, `input FILE`, or `setup|body|script SCRIPT`."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    sys.exit(__import__("clusterq_frozen.command").command.main(*sys.argv[1:]))
