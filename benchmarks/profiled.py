"""The payload under cProfile: profiled.py PROFILE ARGUMENTS. Its own entry point exits before a profile is written."""

import cProfile
import sys

from clusterq_ptq.runtime.process import run
from clusterq_ptq.runtime.signals import Signals

profile = cProfile.Profile()
status = profile.runcall(run, sys.argv[2:], Signals())
profile.dump_stats(sys.argv[1])
sys.exit(status)
