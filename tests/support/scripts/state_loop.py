"""A loop in the manner of accelerate's examples, which saves with `save_state` every third step."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=os.environ.get("OUT"))
parser.add_argument("--start_from", type=Path)
parser.add_argument("--finds_its_own", action="store_true")
parser.add_argument("--saves_alone", action="store_true")
parser.add_argument("--every", type=int, default=3)
args = parser.parse_args()

accelerator = Accelerator()
torch.manual_seed(0)
rows = torch.randn(16, 4)
model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2)) for _ in range(2)))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
loaders = DataLoader(rows, 2, shuffle=True), DataLoader(rows, 8)
model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, *loaders)

if args.finds_its_own and args.out.exists():
    args.start_from = max((p for p in args.out.iterdir() if p.is_dir()), key=os.path.getctime)
step = 0
if args.start_from:
    accelerator.load_state(args.start_from)
    step = int(args.start_from.name.removeprefix("step_"))

while step < 16:
    seen = step % len(loader)
    for batch in accelerator.skip_first_batches(loader, seen) if seen else loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        accelerator.print(f"took step {step}.", flush=True)
        if step >= int(os.environ.get("STOP_AT", "99")):
            if step == int(os.environ["STOP_AT"]) and accelerator.is_main_process:
                os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(0.5)
        if step % args.every == 0 and (accelerator.is_main_process or not args.saves_alone):
            accelerator.save_state(args.out / f"step_{step}")
            (args.out / f"step_{step}" / "own.txt").touch()
    list(held_out)
accelerator.save_state(args.out / "step_99")
