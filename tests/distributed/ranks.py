"""Run on each rank by test_ranks.py."""

import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))

import sharded_models
import sharded_operators

sys.modules["fla"] = None  # As conftest.py does, which ranks don't load.
device = sys.argv[1]
gpus = torch.cuda.device_count() if device == "cuda" else 0
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
# NCCL refuses ranks that share a GPU.
backend = "nccl" if gpus >= int(os.environ["WORLD_SIZE"]) else "gloo"
dist.init_process_group(backend, timeout=datetime.timedelta(seconds=120))
for module in (sharded_operators, sharded_models):
    for name, check in vars(module).items():
        if name.startswith("check_"):
            check(device)
dist.destroy_process_group()
print("all checks pass", flush=True)
