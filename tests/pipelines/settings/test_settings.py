import pytest

from truestep.components import Exponential, Linear, SetupError
from truestep.pipelines.cli.launch import parse_runs
from truestep.pipelines.settings.files import read_settings, to_yaml
from truestep.recipes import a2c, mappo, ppo, sac, td3


def from_flags(*argv, recipe=ppo):
    (config,) = parse_runs("truestep", recipe.Config, [str(word) for word in argv])
    return config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": (0.9,)}, r"gamma: .* got \(0.9,\), a tuple: is there a stray comma"),
        ({"lr": (0.1,)}, "lr: .*stray comma"),
        ({"gama": 0.9}, "no setting 'gama'; did you mean 'gamma'"),
        ({"buffer_size": 5}, "no setting 'buffer_size'"),
        ({"lr": {"grid_search": [1, 2]}}, "lr: got an unsampled search space"),
        ({"lr": True}, "lr: is not a switch"),
        ({"lr": float("nan")}, "lr: must be finite"),
        ({"lr": Linear(1e-3, -1)}, "lr: must be finite and at least 0"),
        ({"lr": {"kind": "exponential", "start": 1, "rate": 1}}, "lr: .*must name the clock"),
        ({"lr": {"kind": "liner"}}, "did you mean 'linear'"),
        ({"lr": {"kind": "linear", "start": 1}}, "lr: end: is required"),
        ({"lr": {"kind": "linear", "start": 1, "ends": 0}}, "did you mean 'end'"),
        ({"lr": Linear(1, 0), "total_episodes": 5}, "lr: .*needs a duration"),
        ({"frames_per_batch": 3071.6}, "frames_per_batch: .*fractional part"),
        ({"hidden_sizes": [64, 0]}, "hidden_sizes.1"),
        ({"total_frames": None}, "the run has no end"),
    ],
)
def test_a_bad_setting_is_named_with_its_cause(settings, message):
    with pytest.raises(SetupError, match=message):
        ppo.Config(**settings).resolved()


def test_an_unsampled_search_space_is_named():
    distribution = pytest.importorskip("optuna.distributions").FloatDistribution(0.1, 1)
    with pytest.raises(SetupError, match="lr: got an unsampled search space"):
        ppo.Config(lr=distribution)
    with pytest.raises(SetupError, match="lr: start: got an unsampled search space"):
        ppo.Config(lr={"kind": "linear", "start": distribution, "end": 0})


CLEAN = "lr: 0.0003\ntotal_frames: 1000000\nenv_kwargs:\n  g: 0.001\n"


@pytest.mark.parametrize(
    "content",
    [
        b"lr: 3e-4\ntotal_frames: 1e6\nenv_kwargs: {g: 1e-3}",
        CLEAN.replace("1000000", "1_000_000").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        b'{\n\t"lr": 3e-4,\n\t"total_frames": 1000000,\n\t"env_kwargs": {"g": 0.001}\n}',
        b"lr: '3e-4'\ntotal_frames: 1000000\nenv_kwargs.g: 0.001",
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    file = tmp_path / "mes réglages.yaml"
    file.write_bytes(content)
    assert from_flags("--config", file) == ppo.Config(
        lr=3e-4, total_frames=10**6, env_kwargs={"g": 1e-3}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"lr: 1\ngamma: 1\nlr: 2", 'line 3: found duplicate key "lr"'),
        (b"lr: [1", "line 1"),
        (b"lr=3e-4", "must hold lines of `name: value`"),
        (b"lr: 0,001", "lr: .*'0,001'"),
        ("# é\nlr: 1".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_broken_file_is_explained(content, message, tmp_path):
    (tmp_path / "file.yaml").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        from_flags("--config", "file.yaml")


def test_an_empty_file_gives_the_defaults(tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert from_flags("--config", "empty.yaml") == ppo.Config()


def test_flags_as_people_type_them():
    config = from_flags(
        *("--num_envs", 3, "--total-frames=1e6", "--hidden-sizes", 8, 16, "--run-dir", "007"),
        *("--no-normalize-rewards", "--squash-actions", "--max-grad-norm", "null"),
        *("--lr", "{kind: exponential, rate: 1e-2, clock: iterations}", "--lr.start", "3e-3"),
        *("--env-kwargs.render_fps", -2),
    )
    assert config == ppo.Config(
        num_envs=3,
        total_frames=10**6,
        hidden_sizes=(8, 16),
        run_dir="007",
        normalize_rewards=False,
        squash_actions=True,
        max_grad_norm=None,
        lr=Exponential(3e-3, 0.01, clock="iterations"),
        env_kwargs={"render_fps": -2},
    )


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults(tmp_path):
    (tmp_path / "file.yaml").write_text("env: Pendulum-v1\ntau: 0.5\nlr: 0.5")
    config, defaults = (
        from_flags("--config", "file.yaml", "--lr", 0.25, recipe=sac),
        sac.Config(preset=False),
    )
    assert (config.lr, config.tau) == (0.25, 0.5)
    assert (config.hidden_sizes, defaults.hidden_sizes) == ((64, 64), (256, 256))
    assert config.buffer_size == defaults.buffer_size


@pytest.mark.parametrize("recipe", [a2c, mappo, ppo, sac, td3])
def test_every_preset_is_valid(recipe):
    for env, preset in read_settings(recipe.Config.presets_file).items():
        assert recipe.Config(env=env.replace("*", "Pong-v5")).resolved()._from_preset == preset


@pytest.mark.parametrize(
    ("clock", "duration"),
    [("frames", 1000), ("iterations", 10), ("updates", 10 * 2 * 2), ("episodes", 7)],
)
def test_a_duration_is_resolved_once(clock, duration):
    sizes = {
        "num_envs": 4,
        "frames_per_batch": 99,
        "minibatch_size": 30,
        "accumulate": 3,
        "epochs": 2,
    }
    config = ppo.Config(
        lr=Linear(1, 0, clock=clock), total_frames=1000, total_episodes=7, **sizes
    ).resolved()
    assert config.frames_per_batch == 100
    assert config.replace(total_frames=5000).resolved().lr.duration == duration


@pytest.mark.parametrize("recipe", [a2c, mappo, ppo, sac])
def test_resolved_settings_survive_their_file(recipe, tmp_path):
    config = recipe.Config(lr=Linear(1e-5, 0), env_kwargs={"name": "1e3", "x": 1e-7}).resolved()
    text = to_yaml(config.to_data())
    (tmp_path / "config.yaml").write_text(text)
    assert (
        from_flags("--config", "config.yaml", recipe=recipe).resolved().to_data()
        == config.to_data()
    )
    assert "1.0e-05" in text


@pytest.mark.parametrize(
    ("recipe", "settings", "name"),
    [
        (ppo, {"num_envs": 10**5, "env_workers": True}, "num_envs"),
        (ppo, {"frames_per_batch": 10**12}, "frames_per_batch"),
        (ppo, {"hidden_sizes": (10**6, 10**6)}, "hidden_sizes"),
        (sac, {"buffer_size": 10**12}, "buffer_size"),
        (sac, {"minibatch_size": 10**12}, "minibatch_size"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_an_estimate(recipe, settings, name):
    with pytest.raises(SetupError, match=rf"{name}: .* at least [\d,.]+ GiB"):
        recipe.build(recipe.Config(**settings))
