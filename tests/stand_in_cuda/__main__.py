"""Runs a module or a script under the stand-in."""

import argparse
import runpy
import sys

from stand_in_cuda import device, nccl
from stand_in_cuda.library import load


def main():
    parser = argparse.ArgumentParser(prog="python -m stand_in_cuda", allow_abbrev=False)
    parser.add_argument("--gpus", type=int, default=2, choices=range(1, 17), metavar="N")
    parser.add_argument("--gpu-bytes", type=int, default=80 << 30, help="the memory of each GPU")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script or module, and its arguments")
    options = parser.parse_args()

    device.install(load(), options.gpus, options.gpu_bytes)
    nccl.install()
    sys.argv = options.program
    if options.is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


main()
