"""Bad input gets one line that names the cause, and good input is taken."""

import os
import re
from pathlib import Path

import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from truestep.components import Schedule, SetupError
from truestep.components.state.seeding import RandomStream
from truestep.pipelines import resume
from truestep.pipelines.cli.launch import parse_runs
from truestep.pipelines.experiments.tune.cluster import _scratch_home
from truestep.pipelines.experiments.tune.space import SearchSpace, round_counts
from truestep.recipes import ppo, sac
from truestep.recipes.command import main

import toys
from helpers import SMALL_PPO

ALIASES = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 9)
)


@pytest.mark.parametrize(
    ("argv", "content", "message"),
    [
        (["ppo"], "env_kwargs: " + "{a: " * 600 + "1" + "}" * 600, "at most 30 levels"),
        (["ppo"], "env_kwargs" + ".a" * 300 + ": 1", "at most 30 levels"),
        (["ppo", "--env-kwargs", "[" * 600 + "]" * 600], "", "at most 30 levels"),
        (["ppo"], "env_kwargs: &a {x: *a}", "refers to itself"),
        (["ppo"], ALIASES, "at most 1,000,000 values"),
        (["ppo"], "#" * 1_000_001, "at most 1,000,000 bytes"),
        (["ppo", "--frame-stack=1e9"], "", "frame_stack: .* 1000"),
        (["ppo", "--threads=1e12"], "", "threads: .* 1024"),
        (["td3", "--num-critics=1e9"], "", "num_critics: .* 1000"),
        (["sac", "--accumulate=1e9"], "", "accumulate: must be at most 1,000,000"),
        (["sac", "--accumulate=1e6", "--minibatch-size=1e6"], "", "accumulate and minibatch_size"),
        (["sac", "--n-step=1e9"], "", "n_step: .* 10000"),
        (["mappo", "--max-episode-steps", "9" * 30], "", "max_episode_steps: must be at most"),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_input_past_a_limit_is_refused(argv, content, message, capsys):
    Path("settings.yaml").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main([*argv, "--config=settings.yaml"])
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    "argv",
    [["ppo", "--device=cuda"], ["tune", "ppo", "--space=exponential_lr", "--gpus-per-trial=1"]],
)
def test_asking_for_a_gpu_where_there_is_none(argv, capsys, monkeypatch):
    monkeypatch.setattr("truestep.pipelines.experiments.tune.tuner.started_ray", None)
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert re.search("no GPU|has 0 GPUs", capsys.readouterr().err)


def test_text_that_looks_like_a_switch_is_text_and_the_run_says_so(caplog):
    given = []
    config = ppo.Config(**SMALL_PPO, env_kwargs={"mode": "off"})
    ppo.build(config, env=lambda mode: given.append(mode) or toys.Counter()).close()
    assert set(given) == {"off"}
    assert "env_kwargs.mode is the text 'off'" in caplog.text


def test_a_space_s_plain_mapping_is_no_distribution():
    entries = {"env_kwargs": {"transform": "grey"}, "gamma": {"uniform": [0.9, 1]}}
    assert SearchSpace.parse(ppo.Config, entries, {}).fixed == {"env_kwargs": {"transform": "grey"}}


def test_a_negative_number_with_an_exponent():
    (config,) = parse_runs(
        "sac", sac.Config, ["--target-entropy", "-1e-1", "--env-kwargs.g", "-2E3"]
    )
    assert (config.target_entropy, config.env_kwargs) == (-0.1, {"g": -2000})


class Own(ppo.Config):
    warmup: float = 0.1


def test_a_user_s_setting_called_warmup_is_not_rounded():
    assert round_counts(Own, {"warmup": 0.3}) == {"warmup": 0.3}


def test_a_schedule_of_one_s_own_names_the_way_to_use_it():
    class Steps(Schedule):
        def _curve(self, ticks):
            return 0.1

    with pytest.raises(SetupError, match=r"lr: a Steps cannot be .* stepper\.schedule"):
        ppo.Config(lr=Steps())


def test_resuming_with_a_config_of_one_s_own_names_the_fix(no_export):
    ppo.build(Own(**SMALL_PPO, total_frames=64, run_dir="run")).run()
    with pytest.raises(SetupError, match=r"'warmup'.*config_class="):
        resume("run", build=ppo.build)
    assert resume("run", config_class=Own, total_frames=128).run()["iteration"] == 2


@pytest.mark.parametrize(("saved", "present"), [(2, 1), (1, 2)])
def test_a_run_moves_between_machines_with_different_numbers_of_gpus(saved, present, monkeypatch):
    generators = []

    def set_state(states):
        for index, state in enumerate(states):
            generators[index] = state

    for name in ("is_available", "is_initialized"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: list(generators))
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", set_state)
    generators[:] = [torch.tensor([7])] * saved
    state = RandomStream(0).state_dict()
    generators[:] = [torch.tensor([0])] * present
    stream = RandomStream(1)
    stream.load_state_dict(state)
    with stream.active():
        assert [one.item() for one in generators] == [7, 0][:present]


def test_a_storage_on_another_device_gets_no_generator_of_the_cpu():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9, device="meta"))
    sac.build(sac.Config(), buffer=buffer).close()
    assert buffer._rng is None


def test_ray_s_scratch_home_also_holds_on_windows(tmp_path, monkeypatch):
    monkeypatch.delenv("USERPROFILE", raising=False)
    with _scratch_home(tmp_path):
        assert Path(os.environ["USERPROFILE"], "ray_bootstrap_config.yaml").exists()
    assert "USERPROFILE" not in os.environ
