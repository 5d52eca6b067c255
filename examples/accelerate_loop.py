"""A hand-written loop on the Python API, with a model that is not from transformers.

    accelerate launch --config_file accelerate_configs/shard_grad_op.yaml \
        examples/accelerate_loop.py runs/loop

Stop it, and the same command goes on from there.
"""

import sys

import torch
from torch import nn

import launcher

STEPS, ROWS = 32, 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.layers(hidden)


def main(output_dir: str = "runs/loop") -> None:
    # The profile and any typed flags are found from the command that started us.
    accelerator = launcher.accelerator(fsdp_transformer_layer_cls_to_wrap="Block")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), Block(64), Block(64), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    model, optimizer = accelerator.prepare(model, optimizer)
    rank, ranks = accelerator.process_index, accelerator.num_processes
    batches = torch.randn(STEPS, ROWS, 8)[:, rank::ranks].to(accelerator.device)

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    with launcher.resumable(accelerator, output_dir, **parts) as run:
        for step in range(run.restore() + 1, STEPS + 1):
            features = batches[step - 1]
            labels = (features[:, 0] > features[:, 1]).long()
            loss = nn.functional.cross_entropy(model(features).float(), labels)
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

            must_stop = run.should_stop()
            run.log(step, loss=accelerator.reduce(loss.detach(), "mean").item())
            if run.should_save() or step == STEPS:
                run.save(step)
            if must_stop:
                break

    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
