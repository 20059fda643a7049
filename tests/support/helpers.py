import itertools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss

from truestep.components import (
    Actor,
    Critic,
    Encoder,
    Preprocessor,
    Spaces,
    Stepper,
    trainable_parameters,
)
from truestep.pipelines.runs.checkpoints import find_checkpoint
from truestep.recipes import ppo

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
TRUESTEP = str(Path(sys.executable).with_name("truestep"))
PYTHONPATH = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = os.environ | {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": "lo"}

SMALL = {"hidden_sizes": (8,), "eval_episodes": 0, "checkpoint_every": 0, "preset": False}
SMALL |= {"compile": False}  # Most runs are cut short, which `auto` cannot know.
SMALL_ON_POLICY = SMALL | {"num_envs": 4, "frames_per_batch": 64, "minibatch_size": 32}
SMALL_PPO = SMALL_ON_POLICY | {"epochs": 2}
SMALL_OFF_POLICY = SMALL | {"warmup_frames": 20, "frames_per_iteration": 20, "minibatch_size": 16}
SMALL_VMAS = SMALL_PPO | {"max_episode_steps": 10}
CHECKPOINTED = {"total_frames": 64 * 6, "checkpoint_every": 128, "eval_every": 192}


class MeanProduct(nn.Module):
    """`mean(w * x)`, whose gradient is the mean of x."""

    def __init__(self, key="x"):
        super().__init__()
        self.w, self.key = nn.Parameter(torch.ones(())), key

    def forward(self, batch):
        return TensorDict(loss=(self.w * batch[self.key]).mean())


def quick_only(cases, *quick):
    """Parameters of which all but the `quick` ones are left to `make test-all`."""
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


def rows(*values):
    return TensorDict(
        x=torch.tensor(values, dtype=torch.get_default_dtype()), batch_size=len(values)
    )


def start(run_dir="run", recipe=ppo, **settings):
    return recipe.build(recipe.Config(**SMALL_PPO | CHECKPOINTED | settings, run_dir=run_dir))


def take(pipeline, iterations):
    return list(itertools.islice(pipeline, iterations))


def weights(pipeline):
    steppers = [one.stepper for one in pipeline.learners.values() if one.stepper]
    groups = [g for s in steppers for o in s.optimizers.values() for g in o.param_groups]
    return torch.cat([p.detach().flatten() for group in groups for p in group["params"]])


def read_rows(run_dir, timeless=True):
    found = [
        json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    ]
    return [row | {"seconds": None} if timeless else row for row in found]


def assert_same(first, second, where="state"):
    """Nested data is equal, bit for bit."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), where
        for key in first:
            assert_same(first[key], second[key], f"{where}[{key!r}]")
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), where
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        np.testing.assert_array_equal(first, second, where)


def run_process(*command, timeout=200):
    command = [str(word) for word in command]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=ENVIRONMENT)


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_examples(page, request):
    """Run a page's Python examples in order. One that begins with `# file: NAME` is saved there."""
    script = ""
    for block in code_blocks(page, "python"):
        if file := re.match(r"# file: (\S+)", block):
            Path(file[1]).write_text(block)
        else:
            script += block
    if "from ray" in script:
        Path("example.py").write_text(script)
        prefix = request.getfixturevalue("loopback_only")
        result = run_process(*prefix, sys.executable, "example.py", timeout=400)
        assert result.returncode == 0, result.stderr
    else:
        if "export.load" not in script and "load_policy" not in script:
            request.getfixturevalue("no_export")
        exec(compile(script, page.name, "exec"), {"__name__": "__main__"})


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    return [*launcher, "--master-addr", "127.0.0.1", "--master-port", free_port(), *command]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def flags(settings):
    words = []
    for name, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words.append(f"--{name.replace('_', '-')}={text}")
    return words


def assert_same_run(first, second):
    """Two finished runs have the same log, and the same last checkpoint but for its timing."""
    assert read_rows(first) == read_rows(second)
    states = [find_checkpoint(Path(run)) for run in (first, second)]
    for state in states:
        del state["progress"]["seconds"]
        for rank in state["ranks"]:
            del rank["collection"]
    assert_same(*states)


def uniform_ppo(**options):
    """A policy that is uniform over two actions whatever it sees, and does not move."""
    agent = Spaces(spaces.Box(-1, 1, (1,)), spaces.Discrete(2))
    encoder = Encoder(Preprocessor(agent.observation), nn.Linear(1, 2))
    actor = Actor(encoder, agent)
    nn.init.zeros_(actor.head.linear.weight)
    ppo = ClipPPOLoss(actor, Critic(encoder), functional=False, entropy_coeff=0)
    return ppo, Stepper({"ppo": ppo}, torch.optim.SGD(trainable_parameters(ppo), 0.0), **options)


def with_ratios(*ratios):
    zeros = torch.zeros(len(ratios), 1)
    entries = dict.fromkeys(("observation", "action_sample", "advantage", "value_target"), zeros)
    return TensorDict(
        entries | {"action_log_prob": (0.5 / torch.tensor(ratios)).log()}, len(ratios)
    )


class Convolves(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, batch):
        return TensorDict(loss=self.layer(batch["x"]).square().mean())


def trained_convolution(kind=Stepper, **options):
    loss = Convolves()
    stepper = kind({"main": loss}, torch.optim.Adam(loss.parameters(), 0.01, fused=True), **options)
    for images in torch.randn(6, 4, 3, 5, 5):
        stepper.step(TensorDict(x=images, batch_size=4))
    return loss.layer.weight
