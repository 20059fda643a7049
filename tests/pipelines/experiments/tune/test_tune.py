import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from truestep.components import SetupError
from truestep.pipelines.experiments.tune.space import SearchSpace, round_counts
from truestep.pipelines.experiments.tune.trials import metric_key
from truestep.pipelines.settings.files import read_settings
from truestep.recipes import mappo, ppo
from truestep.recipes.command import main

from helpers import ENVIRONMENT, SMALL_PPO, TRUESTEP, flags, read_rows, run_process


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"gama": {"uniform": [0.9, 1]}}, "did you mean 'gamma'"),
        ({"gamma": {"uniform": [0.9, 1.1]}}, "gamma: .* less than or equal to 1"),
        ({"gamma": {"uniform": [1, 0.9]}}, r"takes \[low, high\]"),
        ({"lr": {"loguniform": [0, 1]}}, "positive ends"),
        ({"lr": {"log_uniform": [0.1, 1]}}, "did you mean 'loguniform'"),
        ({"lr.start": {"uniform": [0.1, 1]}}, "kind is one of"),
        ({"hidden_sizes": {"choice": [[8], [0]]}}, "hidden_sizes"),
        ({"gamma": 0.9}, "nothing to search"),
    ],
)
def test_a_space_is_checked_before_the_first_trial(entries, message):
    with pytest.raises(SetupError, match=message):
        SearchSpace.parse(ppo.Config, entries, {})


def test_only_whole_number_settings_are_rounded():
    drawn = {
        "frames_per_batch": 3071.6,
        "gamma": 0.6,
        "hidden_sizes": (7.7, 3.0),
        "accumulate": 2.2,
    }
    drawn |= {"lr": {"start": 0.6, "warmup": 9.9}, "groups.agent.epochs": 2.6, "env_kwargs.g": 2.6}
    rounded = {"frames_per_batch": 3072, "hidden_sizes": [8, 3], "accumulate": 2}
    rounded |= {"lr": {"start": 0.6, "warmup": 10}, "groups.agent.epochs": 3}
    assert round_counts(mappo.Config, drawn) == drawn | rounded


EXTRA_LOSS = """
import torch
from tensordict import TensorDict


class RewardPrediction(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, torch.nn.Linear(encoder.out_features, 1)

    def forward(self, batch):
        error = self.head(self.encoder(batch["observation"])) - batch["next", "reward"]
        return TensorDict(loss=error.square().mean())


@recipe"""


@pytest.mark.slow
def test_a_copied_recipe_with_an_extra_loss_is_resumed_evaluated_and_tuned(loopback_only, capsys):
    main(["copy", "ppo", "mine.py"])
    source = Path("mine.py").read_text().replace("\n@recipe", EXTRA_LOSS)
    Path("mine.py").write_text(
        source.replace('{"ppo": ppo}', '{"ppo": ppo, "reward": RewardPrediction(actor.encoder)}')
    )
    assert (
        run_process(
            sys.executable, "mine.py", *flags(SMALL_PPO), "--total-frames=64", "--run-dir=run"
        ).returncode
        == 0
    )
    main(["resume", "run", "--total-frames=128"])
    assert [row["reward/loss"] > 0 for row in read_rows("run")] == [True, True]
    main(["eval", "run", "--episodes=2"])
    assert "mean return" in capsys.readouterr().out

    sizes = "--minibatch-size=2048 --epochs=2 --eval-episodes=2 --total-episodes=60"
    command = [TRUESTEP, "tune", "mine.py", "--space=exponential_lr", "--trials=4", "--parallel=2"]
    result = run_process(*loopback_only, *command, *sizes.split(), "--sweep-dir=sweep", timeout=400)
    assert result.returncode == 0, result.stderr
    table = [line.split() for line in Path("sweep/trials.txt").read_text().splitlines()[1:]]
    assert len({trial[4] for trial in table}) == 4
    for name, *_, start, rate, _, _, frames_per_batch, _, _ in table:
        run = Path("sweep/trials", name, "run")
        config, rows = read_settings(run / "config.yaml"), read_rows(run)
        lr = config["lr"]
        assert (lr["start"], lr["rate"]) == pytest.approx((float(start), float(rate)), rel=1e-3)
        assert [row["lr"] for row in rows] == [
            lr["start"] * math.exp(-lr["rate"] * n) for n in range(len(rows))
        ]
        assert rows[0]["frames"] == config["frames_per_batch"] == int(frames_per_batch)
    assert Path("sweep/sweep.png").stat().st_size > 0

    main(["mine.py", "--config=sweep/best.yaml", "--run-dir=best"])
    assert f"Best eval/return: {read_rows('best')[-1]['eval/return']:.6g}," in result.stdout


@pytest.mark.slow
def test_a_grid_survives_a_failing_trial_and_an_interruption(loopback_only):
    Path("space.yaml").write_text("env: {choice: [CartPole-v1, Missing-v0, Acrobot-v1]}")
    settings = flags(SMALL_PPO | {"total_frames": 640, "checkpoint_every": 64})
    command = [
        *loopback_only,
        TRUESTEP,
        "tune",
        "ppo",
        "--space=space.yaml",
        "--searcher=grid",
        *settings,
    ]
    command += ["--parallel=1", "--metric=grad_norm", "--minimize", "--no-asha"]
    first = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)
    for line in first.stdout:
        if "100% of its run" in line:
            first.send_signal(signal.SIGINT)
    assert first.wait() == 130

    result = run_process(*command, timeout=400)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("100% of its run") == 1
    table = [line.split() for line in Path("sweeps/ppo-space/trials.txt").read_text().splitlines()]
    assert [trial[1] for trial in table[1:4]] == ["finished", "finished", "failed"]
    assert float(table[1][3]) < float(table[2][3])
    assert "not a Gymnasium environment" in result.stdout


def test_a_setting_given_outright_is_not_searched():
    entries = {"gamma": {"uniform": [0.9, 1]}, "epochs": {"randint": [1, 3]}}
    space = SearchSpace.parse(ppo.Config, entries, {"gamma": 0.5})
    assert (list(space.dimensions), space.config(space.first).gamma) == (["epochs"], 0.5)


def test_competing_teams_are_never_averaged_into_one_score():
    def key(**groups):
        with mappo.build(mappo.Config(env="simple_tag", num_envs=1, groups=groups)) as pipeline:
            return metric_key(pipeline, "eval/return")

    assert key(adversary={"frozen": True}) == "agent/eval/return"
    with pytest.raises(SetupError, match="name one, as in adversary/eval/return"):
        key()
