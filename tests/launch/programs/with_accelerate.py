"""A rank that meets the others through accelerate, and writes down what it saw."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

accelerator = Accelerator()
total = accelerator.reduce(torch.tensor([accelerator.process_index + 1]), "sum")
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "sum": int(total), "world": accelerator.num_processes}
Path(os.environ["CLUSTERQ_RUN_DIR"], f"seen-{accelerator.process_index}.json").write_text(json.dumps(seen))
print(f"probe {accelerator.process_index} is done")
accelerator.end_training()
