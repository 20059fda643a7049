import json
import sys
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from truestep.components import SetupError
from truestep.pipelines import evaluate
from truestep.pipelines.settings.files import read_settings
from truestep.recipes import ppo
from truestep.recipes.command import main

import toys
from helpers import (
    ENVIRONMENT,
    ROOT,
    SMALL_OFF_POLICY,
    SMALL_ON_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    TRUESTEP,
    assert_same_run,
    flags,
    read_rows,
    run_process,
)

SHORT = SMALL_PPO | {"total_frames": 128, "eval_episodes": 2}


@pytest.mark.slow
def test_the_command_the_script_and_python_make_the_same_run_folder():
    schedule = "{kind: exponential, start: 3e-3, rate: 0.01, clock: iterations}"
    result = run_process(TRUESTEP, "ppo", *flags(SHORT), "--lr", schedule, "--run-dir", "été 1")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("ppo.actor_network.encoder") == 1
    for text in ("0.003 at 0", "frames/s", "eval return", "Finished after 128 frames"):
        assert text in result.stdout
    folder = Path("été 1")
    assert imageio.imread(folder / "curves.png").std() > 0
    assert torch.export.load(folder / "policy.pt2").module()(torch.zeros(1, 4)).shape == (1,)
    last = read_rows(folder)[-1]
    assert {
        "iteration",
        "frames",
        "episodes",
        "updates",
        "seconds",
        "lr",
        "grad_norm",
    } < last.keys()
    event = EventAccumulator(str(folder)).Reload().Scalars("eval/return")[-1]
    assert (event.step, event.value) == (128, last["eval/return"])

    script = run_process(
        sys.executable,
        ROOT / "recipes" / "ppo.py",
        "--config",
        folder / "config.yaml",
        "--run-dir=script",
    )
    assert script.returncode == 0, script.stderr
    ppo.build(ppo.Config(**read_settings(folder / "config.yaml"), run_dir="python")).run()
    for other in ("script", "python"):
        assert_same_run(folder, other)
        assert json.loads(Path(other, "run.json").read_text())["recipe"] == "ppo"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["pop"], "did you mean 'ppo'"),
        (["ppo", "--num-env", "3"], "did you mean '--num-envs'"),
        (["ppo", "--gamma", "2"], "gamma: input should be less than or equal to 1"),
        (["ppo", "--env", "CartPol-v1"], "did you mean 'CartPole-v1'"),
        (["ppo", "--env", "missing.py:Env"], "there is no file"),
        (["ppo", "--env", toys.path("Countr")], "did you mean 'Counter'"),
        (["ppo", "--env-kwargs", "{gravity: 3}"], "unexpected keyword argument 'gravity'"),
        (["ppo", "--env=FrozenLake-v1", "--env-kwargs.map_name=9x9"], "raised KeyError: '9x9'"),
        (["ppo", "--lr", "{kind:linear,start:1}"], "a space after each colon"),
        (["ppo", "--config", "missing.yaml"], "cannot read missing.yaml"),
        (["ppo", "--device", "abacus"], "device: 'abacus'"),
        (["ppo", "--init-from", "nowhere"], "init_from"),
        (["mappo", "--env", "balanse"], "did you mean 'balance'"),
        (["sac", "--epochs", "3"], "no setting --epochs"),
        (["resume", "nowhere"], "not a run's folder"),
        (["eval", "nowhere"], "not a run's folder"),
        (["compare", "."], "there is no run"),
        (["copy", "ppo", "random.py"], "would hide the module"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(argv, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    output = capsys.readouterr()
    assert (stop.value.code, output.out, output.err.count("\n")) == (2, "", 1)
    assert message in output.err
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_never_overwritten(no_export):
    main(["ppo", *flags(SHORT), "--run-dir=run"])
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    with pytest.raises(SystemExit, match="2"):
        main(["ppo", *flags(SHORT), "--run-dir=run", "--seed=1"])
    assert {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("recipe", "small"),
    [
        ("ppo", SMALL_PPO),
        ("ppo-inverse-dynamics", SMALL_PPO),
        ("a2c", SMALL_ON_POLICY),
        ("mappo", SMALL_VMAS),
        ("ippo", SMALL_VMAS),
        ("sac", SMALL_OFF_POLICY),
        ("td3", SMALL_OFF_POLICY),
        ("ddpg", SMALL_OFF_POLICY),
    ],
)
@pytest.mark.slow
def test_a_copy_is_the_real_recipe(recipe, small, no_export):
    main(["copy", recipe, "mine.py"])
    assert "stepper = Stepper(" in Path("mine.py").read_text()
    for name in (recipe, "mine.py"):
        main([name, *flags(small), "--total-frames=40", f"--run-dir=run-{name}"])
    assert_same_run(f"run-{recipe}", "run-mine.py")
    with pytest.raises(SystemExit, match="2"):
        main(["copy", recipe, "mine.py"])


@pytest.mark.slow
def test_the_terminal_says_what_is_compiled(capsys, no_export):
    main(["mappo", *flags(SMALL_VMAS), "--total-frames=64", "--compile"])
    assert "navigation" in next(x for x in capsys.readouterr().out.splitlines() if "Compiling" in x)


def test_an_optimizer_s_own_rate_is_not_silently_replaced():
    with pytest.raises(SetupError, match="Set lr in the Config"):
        ppo.build(ppo.Config(), optimizer=lambda parameters, lr: torch.optim.SGD(parameters, 0.5))
    with pytest.raises(SetupError, match="Set lr in the Config"):
        ppo.build(ppo.Config(), optimizer=partial(torch.optim.SGD, lr=0.5))


def test_eval_with_other_env_kwargs(capsys, no_export):
    main(["ppo", *flags(SHORT), "--env", toys.path("Counter"), "--run-dir=run"])
    main(["eval", "run", "--episodes=3", "--env-kwargs", "{length: 9}"])
    assert capsys.readouterr().out.endswith("mean return 9, 95% interval [9, 9], over 3 episodes\n")


@pytest.mark.slow
def test_eval_plays_a_swapped_encoder_through_its_export():
    row = ppo.build(ppo.Config(**SHORT, run_dir="run"), encoder=torch.nn.Linear(4, 5)).run()
    assert evaluate("run", 2)[""].mean() == row["eval/return"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "small", "video"),
    [("mappo", SMALL_VMAS, "team.gif"), ("ppo", SMALL_PPO, "pole.mp4")],
)
def test_a_video_without_a_display(recipe, small, video, no_export, monkeypatch):
    main([recipe, *flags(small), "--total-frames=64", "--run-dir=run"])
    monkeypatch.delitem(ENVIRONMENT, "DISPLAY", raising=False)
    result = run_process(TRUESTEP, "eval", "run", "--episodes=2", "--video", video)
    if "need Mesa" in result.stderr and recipe == "mappo":
        assert (result.returncode, result.stdout) == (2, "")
        pytest.skip("Mesa is not installed, and the command says so")
    assert (result.returncode, result.stderr) == (0, "")
    frames = imageio.mimread(video, memtest=False)
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.slow
def test_compare_takes_the_seeds_of_real_runs_together(capsys, no_export):
    for length in (2, 4):
        env = ["--env", toys.path("Counter"), "--env-kwargs.length", str(length)]
        main(["ppo", *flags(SHORT), *env, "--seeds", "0", "1", "2", f"--run-dir=runs/{length}"])
    log = Path("runs/4/seed-2/metrics.jsonl")
    log.write_text(log.read_text().replace('"eval/return": 4.0', '"eval/return": 7.0'))
    capsys.readouterr()
    main(["compare", "runs", "--plot=plots/compare.png"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == [
        "runs frames train/return eval/return",
        "Counter length=2: ppo 3 128 2 [2, 2] 2 [2, 2]",
        "Counter length=4: ppo 3 128 4.0 [4.0, 4.0] 5.0 [4.0, 7.0]",
    ]
    assert imageio.imread("plots/compare.png").std() > 0
