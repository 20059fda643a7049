"""Transforms have one set of statistics across worker processes and ranks."""

from contextlib import closing
from functools import partial

import pytest
import torch
from torchrl import envs
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl_envs import OBSERVATION, path, transformed, watched

from truestep.components import SetupError
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.ranks import Ranks
from truestep.pipelines import OffPolicyPipeline, OnPolicyPipeline, Run
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import ppo, sac

from helpers import SMALL_OFF_POLICY, run_process, take, torchrun

SMALL = {"num_envs": 2, "frames_per_batch": 8, "minibatch_size": 8, "epochs": 1}
SMALL |= {"hidden_sizes": [4], "eval_episodes": 1, "unread_entries": "ignore"}


@pytest.mark.parametrize("decay", [1.0, 0.9])
def test_joining_gives_the_mean_of_what_the_ranks_saw(decay):
    """Two ranks see one constant each, twice and six times, after a common start."""
    copies = [transformed(envs.VecNormV2(OBSERVATION, decay=decay)) for _ in range(3)]
    first, second, oracle = (EnvTransforms([env]) for env in copies)
    for other in (second, oracle):
        other.load_state_dict(first.state_dict())

    def show(transforms, value, times):
        for _ in range(times):
            entries = transforms.base.observation_spec.zero() + value
            transforms.chain[0]._step(entries, entries)

    class Pair(Ranks):
        size = 2

        def gather(self, value):
            sent.append(value)
            return sent

    sent = []
    show(first, 10, 2), show(second, 50, 6), show(oracle, 40, 8)
    second.join(Pair()), first.join(Pair())
    torch.testing.assert_close(
        first.chain[0].loc["observation"], oracle.chain[0].loc["observation"]
    )


def with_workers(config, kind=MultiSyncCollector, workers=2):
    parts = ppo.build(config.replace(eval_episodes=0), env=watched)
    parts.close()
    with Run(config) as run:
        run.open_envs(gymnasium_source(config, watched))
        collector = kind(
            [watched] * workers,
            parts.policy,
            frames_per_batch=8,
            auto_register_policy_transforms=False,
        )
        return OnPolicyPipeline(run, collector, parts.learner)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["collector", "env_workers"])
def test_worker_processes_share_the_run_s_statistics(kind):
    if kind == "collector":
        pipeline = with_workers(ppo.Config(**SMALL))
    else:
        pipeline = ppo.build(ppo.Config(**SMALL, env=path("watched"), env_workers=True))
    batches = []
    pipeline.learner.stages.insert(0, lambda batch: batches.append(batch.clone()) or batch)
    with closing(pipeline):
        take(pipeline, 2)
        before = pipeline.state_dict()["ranks"][0]["transforms"]
        with pipeline.make_evaluator(1) as evaluator:
            evaluator(pipeline.policy, 2)
            evaluated = evaluator.open().transforms.state_dict()
        torch.testing.assert_close(evaluated, before)
    state = before[0]
    # Each worker's init_stats found other values, but all use the saved ones.
    rows = torch.cat(batches, 1)["next"]
    expected = rows["raw"] * state["transforms.1.scale"] + state["transforms.1.loc"]
    torch.testing.assert_close(rows["fixed"], expected)
    running = state["transforms.2._extra_state"]
    count, mean = (running[f"{name}.-|-.observation"] for name in ("count", "loc"))
    assert count >= 16 + 4
    assert (mean - rows["raw"].mean((0, 1))).abs().max() < 3


@pytest.mark.slow
def test_workers_that_take_turns_are_refused():
    config = sac.Config(**SMALL_OFF_POLICY)
    parts = sac.build(config)
    parts.close()
    members = [partial(envs.GymEnv, "Pendulum-v1")] * 2
    collector = MultiAsyncCollector(members, parts.policy, frames_per_batch=4)
    with Run(config) as run, pytest.raises(SetupError, match="would mix their episodes"):
        OffPolicyPipeline(run, collector, parts.learner)


@pytest.mark.slow
def test_ranks_share_the_statistics(tmp_path):
    (tmp_path / "job.py").write_text(f"""
import torch
from truestep.recipes import ppo
pipeline = ppo.build(ppo.Config(**{SMALL}, env={path("watched")!r}))
next(pipeline), next(pipeline)
first, second = (own["transforms"] for own in pipeline.state_dict()["ranks"])
torch.testing.assert_close(first, second, rtol=0, atol=0)
assert first[0]["transforms.2._extra_state"]["count.-|-.observation"] >= 16 + 4
pipeline.close()
""")
    result = run_process(*torchrun(2, "job.py"))
    assert result.returncode == 0, result.stderr
