"""Runs a module on the first GPU, whichever rank this is: torchrun -m payload.shared_gpu -m MODULE ARGUMENTS.

NCCL refuses two ranks on one GPU of one host. As hosts of their own, they talk through its sockets.
"""

import os
import runpy
import sys

os.environ |= {"NCCL_HOSTID": f"host-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
