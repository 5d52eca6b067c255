"""A hand-written loop on the Python API, with a model that is not from transformers.

accelerate launch --config_file accelerate_configs/shard_grad_op.yaml examples/accelerate_loop.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import launcher


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.layers(hidden)


def main() -> None:
    # The profile and any typed flags are found from the command that started us.
    accelerator = launcher.accelerator(fsdp_transformer_layer_cls_to_wrap="Block")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), Block(64), Block(64), nn.Linear(64, 2))
    inputs = torch.randn(2048, 8)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long()), batch_size=32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    losses = []
    for features, labels in loader:
        loss = nn.functional.cross_entropy(model(features).float(), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    observed = launcher.verify(model, accelerator.settings)
    accelerator.print(
        f"{observed.fsdp_sharding_strategy}: loss {losses[0]:.3f} -> {losses[-1]:.3f}"
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
