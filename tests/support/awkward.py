"""A seeded generator of awkward scenarios and losses, each of which is compared with eager code.

python tests/support/awkward.py FIRST LAST tries the seeds in that range.
"""

import importlib.util
import logging
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from truestep.components import CompiledStepper, Stepper, VmasWorlds

# Each term is a statement or none, and an expression. `x` is `[rows, 3]`, and a term is `[rows]`.
ARITHMETIC = [
    ("", "x.tanh().sum(-1)"),
    ("", "x.softmax(-1)[:, 0] * x.log_softmax(-1)[:, 1]"),
    ("", "x.max(-1).values - x.min(-1).values"),
    ("", "x.gather(1, x.argmax(1, keepdim=True))[:, 0]"),
    ("", "torch.where(x[:, 0] > 0, x[:, 1].exp(), x[:, 2].abs())"),
    ("", "x.norm(dim=-1).clamp(0.3, 1.5)"),
    ("", "(x - x.mean(0)).square().mean(-1)"),
    ("", "x.cumsum(1)[:, 1] + x.sigmoid().amax(1)"),
    ("", "torch.cat([x, -x]).view(2, -1, 3).sum(0)[:, 0] + x.T.reshape(-1)[: len(x)]"),
    ("", "(x[:, :, None] @ x[:, None]).sum((1, 2))"),
    ("", "x.roll(1, 0)[:, 0] * x.flip(1)[:, 0]"),
    ("", "(x.abs() + 2).log().sqrt().mean(-1).erf()"),
    ("", "x.round().repeat(1, 4).topk(5, -1).indices[:, 1] * x[:, 0]"),
    ("", "x.round().sort(-1).indices[:, 1] * x[:, 0]"),
    ("", "torch.randn(len(x)) * x[:, 0]"),
    ("y = x.clone(); y[:, 0] = 2; y[:, 1] *= x[:, 2]", "y.sum(-1)"),
    ("y = x * 2; z = y[:, 0]; y += 1", "z"),
    ("y = x[:, 0].clone(); y[y > 0] += 1", "y"),
    ("", "(x[:, 0] if x.mean() > 0 else x[:, 1])"),
    ("", "x[:, 0] * round(float(x.detach().max()))"),
]
CHANGED_FROM_OUTSIDE = [
    ("", "x[:, 0] * self.level"),
    ("", "x[:, 1] * {0.0: 1.0, 1.0: 2.0}.get(self.level, 5.0)"),
    ("", "x[:, 1] * round(self.level) + len(f'{self.level * 5:g}')"),
    ("", "x[:, 2] * LEVEL"),
    ("", "x[:, 0] * TABLE['levels'][0]"),
    ("", "x[:, 0] * float(ARRAY[0])"),
    ("", "x[:, 1] * type(self).shared"),
    ("", "x[:, 1] * self.tensors[0]"),
    ("", "x[:, 2] * float(os.environ['AWKWARD_LEVEL'])"),
    ("", "x[:, 2] * float(getenv('AWKWARD_LEVEL'))"),
    ("", "x[:, 0] * sys.awkward_level"),
    ("", "x[:, 0] * float(Path(__file__).with_name('level').read_text())"),
    ("from . import neighbour", "x[:, 1] * neighbour.LEVEL"),
    ("from .neighbour import LEVEL as level", "x[:, 1] * level"),
]
WITH_EFFECTS = [
    ("self.count += 1", "x[:, 0] * (self.count > 9)"),
    ("type(self).calls += 1", "x[:, 0] * (self.calls % 3)"),
    ("TABLE['calls'] += 1", "x[:, 0] * (TABLE['calls'] > 9)"),
    ("ARRAY[1] += 1", "x[:, 0] * float(ARRAY[1] > 9)"),
    ("self.history.append(len(x))", "x[:, 1] * (len(self.history) % 2)"),
    ("self.seen.add(len(self.seen))", "x[:, 1] * (len(self.seen) % 2)"),
    ("", "x[:, 1] * (next(self.ticks) % 2)"),
    ("", "x[:, 2] * random.gauss(0, 1)"),
    ("", "x[:, 2] * np.random.rand()"),
    ("", "x[:, 2] * self.generator.random()"),
    ("y, self.kept[0] = self.kept[0], x[:, 0].detach()", "y * x[:, 1]"),
    ("self.kept.insert(0, x[:, 0].detach()); y = self.kept.pop()", "y * x[:, 1]"),
    ("self.total += x[:, 0].detach()", "self.total.tanh() * x[:, 1]"),
    ("self.total += 1; self.total.max() > 9 and self.kept[0].add_(1)", "self.kept[0] * x[:, 1]"),
    ("self.total += 1; self.alias.add_(self.total > 9)", "self.other * x[:, 1]"),
]
TERMS = ARITHMETIC + CHANGED_FROM_OUTSIDE + WITH_EFFECTS
ROWS = 5

SOURCE = """
import itertools, os, random, sys
from os import getenv
from pathlib import Path
import numpy as np, torch
from tensordict import TensorDict
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario
from . import neighbour as _

LEVEL, TABLE, ARRAY = 0.0, {{"levels": [0.0], "calls": 0}}, np.zeros(2)


class Terms:
    shared, calls = 0.0, 0

    def prepare(self, rows):
        self.level, self.count, self.history, self.seen = 0.0, 0, [], set()
        self.tensors, self.kept = [torch.zeros(())], [torch.zeros(rows)]
        self.total, self.alias = torch.zeros(rows), torch.zeros(rows)
        self.other = self.alias
        {extras}

    def terms(self, x):
        result = 0.1 * x.sum(-1)
{body}
        return result

    def trace(self):
        return self.count, self.calls, TABLE["calls"], ARRAY[1], self.history, self.seen


class Loss(Terms, torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
        self.prepare(rows)

    def forward(self, batch):
        loss = self.terms(self.layer(batch["x"])).mean()
        return TensorDict(loss=loss, level=torch.tensor(self.level))


class Scenario(Terms, BaseScenario):
    def make_world(self, batch_dim, device):
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        self.prepare(batch_dim)
        return world

    def reset_world_at(self, env_index=None):
        self.world.agents[0].set_pos(torch.rand(2) - 0.5, batch_index=env_index)

    def observation(self, agent):
        return agent.state.pos

    def reward(self, agent):
        return self.terms(torch.cat([agent.state.pos, 3 * agent.state.vel[:, :1]], -1))
"""


def terms_of(seed):
    """The first seeds take one term each, and the others a few at random."""
    chooser = random.Random(seed)
    if seed < len(TERMS):
        return [TERMS[seed]]
    return chooser.sample(ARITHMETIC, 2) + chooser.sample(TERMS, chooser.randint(0, 2))


def load(terms, folder, name):
    package = Path(folder) / name
    package.mkdir()
    lines = [
        line for statement, value in terms for line in (statement, f"result = result + {value}")
    ]
    text = " ".join(lines)
    extras = ["self.ticks = itertools.count()"] * ("ticks" in text)
    extras += ["self.generator = np.random.default_rng(0)"] * ("generator" in text)
    body = "\n".join(f"        {line}" for line in lines if line)
    (package / "__init__.py").write_text("")
    (package / "neighbour.py").write_text("LEVEL = 0.0")
    (package / "main.py").write_text(SOURCE.format(body=body, extras="; ".join(extras)))
    sys.path.insert(0, str(folder))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(f"{name}.main")
    finally:
        sys.path.pop(0)


def set_level(module, owner, level):
    owner.level = module.LEVEL = module.TABLE["levels"][0] = module.ARRAY[0] = level
    type(owner).shared = sys.awkward_level = module._.LEVEL = level
    owner.tensors[0] = torch.tensor(level)
    os.environ["AWKWARD_LEVEL"] = str(level)
    Path(module.__file__).with_name("level").write_text(str(level))


def levels(steps):
    """Each step, with the level to set before it. The changes lie between the checks."""
    return [(step, {0: 0.0, 10: 1.0, 19: 2.0}.get(step)) for step in range(steps)]


def play_scenario(module, compile):
    scenario = module.Scenario()
    options = {"compile": compile, "variable_attributes": ["level"]}
    worlds = VmasWorlds(lambda: scenario, ROWS, **options)
    worlds.restart()
    rewards = []
    for step, level in levels(24):
        if level is not None:
            set_level(module, scenario, level)
        action = torch.rand(ROWS, 1, 2, generator=torch.Generator().manual_seed(step)) * 2 - 1
        rewards.append(worlds.advance({"agents": {"action": action}})["agents"]["reward"])
    return rewards, scenario.trace(), compile and worlds.compiled_step.compiled_steps > 0


def play_loss(module, compile):
    loss = module.Loss(ROWS)
    stepper = (CompiledStepper if compile else Stepper)(
        {"main": loss},
        torch.optim.SGD(loss.parameters(), lr=0.05),
        **{"patient": False} if compile else {},
    )
    reports = []
    for _, level in levels(24):
        if level is not None:
            set_level(module, loss, level)
        metrics = stepper.step(TensorDict(x=torch.randn(ROWS, 4), batch_size=ROWS))
        reports.append(torch.tensor([metrics[key] for key in sorted(metrics)]))
    return [*reports, *loss.parameters()], loss.trace(), compile and bool(stepper.graphs)


def compare(play, seed, folder):
    """Asserts that compiled code gives what eager code does, and says whether any was compiled."""
    results = []
    for compile in (False, True):
        name = f"awkward_{play.__name__}_{seed}_{compile}"
        module = load(terms_of(seed), folder, name)
        for generator in (torch.manual_seed, random.seed, np.random.seed):
            generator(seed)
        try:
            results.append((*play(module, compile), random.random(), np.random.rand()))
        finally:
            vars(sys).pop("awkward_level", None)
            os.environ.pop("AWKWARD_LEVEL", None)
    (expected, trace, _, *draws), (found, found_trace, was_compiled, *found_draws) = results
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert (found_trace, found_draws) == (trace, draws)
    return was_compiled


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for play in (play_scenario, play_loss):
        compiled = failed = 0
        seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
        for seed in seeds:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    compiled += compare(play, seed, folder)
            except Exception as error:
                failed += 1
                print(play.__name__, seed, terms_of(seed), " ".join(repr(error).split())[:200])
        print(f"{play.__name__}: of {len(seeds)}, {compiled} were compiled and {failed} differ")
