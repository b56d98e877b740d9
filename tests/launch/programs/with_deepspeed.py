"""A rank that needs --local_rank. It meets the others through torch: on CPUs, DeepSpeed compiles for minutes first."""

import argparse
import json
import os
import sys
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
args, _ = parser.parse_known_args()
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
total = torch.tensor([rank + 1])
torch.distributed.all_reduce(total)
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "sum": int(total)}
Path(os.environ["CLUSTERQ_RUN_DIR"], f"seen-{rank}.json").write_text(json.dumps(seen))
print(f"probe {rank} is done")
