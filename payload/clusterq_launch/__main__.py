"""Started as `python3 clusterq_launch TOOL ...`, so that no module of the working folder hides the tool's."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).absolute().parents[1])
    tool, *arguments = sys.argv[1:]
    importlib.import_module(f"clusterq_launch.{tool}").main(arguments)
