"""Small plain models that each break one of FSDP's assumptions, and a loop that trains them."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import launcher
from launcher import terminal

WIDTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Plain(nn.Module):
    """Takes 4 rows of 3 positions. Row i routes to expert i // 2, which is its rank's number."""

    def __init__(self, block=Block):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def encode(self, rows):
        hidden = self.first(rows)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def forward(self, rows, step=0, routes=None):
        return self.head(self.encode(rows))


class Scaled(Plain):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, rows, **_):
        return super().forward(rows) * self.scale.exp()


class ReadsABlock(Plain):
    def forward(self, rows, **_):
        early = F.linear(rows, self.blocks[2].up.weight)[..., :WIDTH]
        return self.head(self.encode(early) @ self.blocks[0].up.weight.T[:, :WIDTH])


class Tied(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight = self.blocks[0].up.weight


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(3))  # no row reaches the last

    def forward(self, hidden, routes):
        rows = zip(hidden, routes, strict=True)
        return torch.stack([self.experts[route](row) for row, route in rows])


class Routed(Plain):
    def __init__(self):
        super().__init__(Router)

    def forward(self, rows, routes, step):
        hidden = self.first(rows)
        for block in self.blocks:
            hidden = block(hidden, [(route + step) % 2 for route in routes])
        return self.head(hidden)


class Sometimes(Plain):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(WIDTH, WIDTH)

    def forward(self, rows, step, **_):
        return super().forward(rows if step % 2 else self.extra(rows))


class Stack(nn.Sequential):
    def __init__(self):
        layers = (nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
        super().__init__(*layers, nn.ReLU(inplace=True), nn.Linear(WIDTH, 2))

    def forward(self, rows, **_):
        return super().forward(rows)


class Single(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 2)

    def forward(self, rows, **_):
        return super().forward(rows)


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, rows, **_):
        return self.head(self.norm(self.encode(rows)))


def loss_of(model, step, rows=slice(None)):
    device = next(model.parameters()).device
    inputs = torch.randn(4, 3, WIDTH, generator=torch.Generator().manual_seed(step))
    outputs = model(inputs[rows].to(device), step=step, routes=[0, 0, 1, 1][rows])
    return (outputs.float() - 1).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)


def take_steps(model, optimizer, rows=slice(None), loss=loss_of, before_update=None):
    for step in range(3):
        loss(model, step, rows).backward()
        if before_update:
            before_update(model)
        optimizer.step()
        optimizer.zero_grad()


class Case:
    """One rank's part in training a toy, beside a copy that trains in one plain process."""

    def __init__(self, toy, profile, device, **settings):
        settings = {"mixed_precision": "no"} | settings
        self.accelerator = launcher.accelerator(profile, device=device, **settings)
        torch.manual_seed(0)
        self.model = toy()
        self.plain = copy.deepcopy(self.model).to(self.accelerator.device)
        self.rows = slice(
            2 * self.accelerator.process_index, 2 * self.accelerator.process_index + 2
        )
        terminal.take_warnings()

    def prepare(self, *others):
        prepared = self.accelerator.prepare(self.model, *others)
        self.model = prepared[0] if others else prepared
        assert self.verdict.observed.parameter_share < 0.62, "it is not sharded"
        return prepared[1] if others else None

    @property
    def verdict(self):
        return self.accelerator.verdicts[-1]

    def assert_trained_alike(self, make_optimizer=adamw, tolerance=2e-5, **options):
        take_steps(self.plain, make_optimizer(self.plain), **options)
        state = self.accelerator.get_state_dict(self.model)
        if self.accelerator.is_main_process:
            expected = {name: each.cpu() for name, each in self.plain.state_dict().items()}
            torch.testing.assert_close(dict(state), expected, atol=tolerance, rtol=0)
