"""HAPPO (Kuba et al., 2022): the agents of a team learn one after another, in a random order.

Each agent's advantage is multiplied by the probability ratio of the agents before it. The rest is
MAPPO's. To change how a batch is learnt from, do as here: override `Learner.learn`.
"""

from dataclasses import dataclass, fields
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from truestep.components import Actor, SetupError, Stepper
from truestep.components.envs.reset_rows import MASK
from truestep.components.networks.encoder import parameters_of_others
from truestep.pipelines import Learner, Pipeline, Run, main, recipe
from truestep.pipelines.stages import through
from truestep.pipelines.training.learner import Metrics
from truestep.recipes import configs, mappo, parts


class Config(configs.HAPPO):
    """Heterogeneous-agent PPO: each agent has its own networks, and they learn in turn."""


@recipe
def build(config: Config, **given: Any) -> Pipeline:
    return mappo.build(cast(mappo.Config, config), learner=make_learner, **given)


def make_learner(run: Run, config: Any, name: str, roster: parts.Roster) -> Learner:
    if roster.swaps[name]["actor"] is not None and not config.frozen:
        raise SetupError(
            "actor: happo needs a network for each agent. Pass its layers as encoder=."
        )
    usual = mappo.make_learner(run, config, name, roster)
    if usual.stepper is None:
        return usual
    team = roster.teams.setdefault(config.team_of(name), Team(run))
    own = {one.name: getattr(usual, one.name) for one in fields(usual) if one.init}
    return InTurn(**own, team=team, agents=roster.spaces[name].agents or 1)


@dataclass(kw_only=True, eq=False)
class InTurn(Learner):
    """A group whose agents each learn when their team gives them the turn."""

    team: "Team"
    agents: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.team.members.append(self)
        self._waiting: list[torch.Tensor] = []
        for optimizer in cast(Stepper, self.stepper).optimizers.values():
            optimizer.register_step_pre_hook(self._hold_the_others)

    def _hold_the_others(self, *_: Any) -> None:
        for parameter in self._waiting:
            parameter.grad = None  # Momentum would move a weight whose gradient is merely 0.

    def learn(self, batch: TensorDictBase) -> list[Metrics]:
        return self.team.learn(batch)[self]

    def take_turn(self, agent: int, rows: TensorDictBase, factor: torch.Tensor) -> list[Metrics]:
        """Train one agent. `factor` has a number for each frame."""
        advantage = rows["advantage"]
        is_its_own = torch.arange(self.agents, device=advantage.device) == agent
        own = rows.copy().set(MASK, _valid(rows) & is_its_own)
        own.set("advantage", advantage * factor[..., None, None])
        losses = [term.loss for term in cast(Stepper, self.stepper).terms.values()]
        self._waiting = parameters_of_others(losses, agent)
        return self.train_on(own)

    @torch.no_grad()
    def ratio(self, agent: int, rows: TensorDictBase) -> torch.Tensor:
        """For each frame, how much likelier the agent's action has become since it was taken."""
        actor, size = cast(Actor, self.actor), cast(Stepper, self.stepper).micro_batch_size
        chunks = rows.split(size or len(rows))
        now = torch.cat([actor.get_dist(part).log_prob(part["action_sample"]) for part in chunks])
        change: torch.Tensor = (now - rows["action_log_prob"]).where(_valid(rows), 0.0)
        return change[..., agent].exp()


class Team:
    """The groups that cooperate. The first to be given a batch has all of them learn from it."""

    def __init__(self, run: Run) -> None:
        self.members: list[InTurn] = []
        self._run = run
        self._latest: tuple[TensorDictBase | None, dict[InTurn, list[Metrics]]] = None, {}

    def learn(self, batch: TensorDictBase) -> dict[InTurn, list[Metrics]]:
        if batch is not self._latest[0]:
            self._latest = batch, self._take_turns(batch)
        return self._latest[1]

    def _take_turns(self, batch: TensorDictBase) -> dict[InTurn, list[Metrics]]:
        rows = {group: through(group.stages, batch) for group in self.members}
        shapes = {own["advantage"].shape[:-2] for own in rows.values()}
        if len(shapes) > 1:
            raise SetupError("teams: in happo, groups need the same memory and sequence_length")
        turns = [(group, agent) for group in self.members for agent in range(group.agents)]
        # From the iteration alone, so that all ranks and a resumed run have the same order.
        iteration = cast(Stepper, self.members[0].stepper).clocks.iterations
        order = np.random.default_rng(self._run.seed("turns", iteration)).permutation(len(turns))

        factor = torch.ones(shapes.pop(), device=self._run.device)
        metrics: dict[InTurn, list[Metrics]] = {group: [] for group in self.members}
        for group, agent in (turns[index] for index in order):
            metrics[group] += group.take_turn(agent, rows[group], factor)
            if len(factor):  # A rank may have no environments.
                factor = factor * group.ratio(agent, rows[group])
        for group in self.members:
            group.update_normalizers(rows[group], self._run.ranks)
        return metrics


def _valid(rows: TensorDictBase) -> torch.Tensor:
    """`[..., agents]` flags, without inactive agents and the padding of sequences."""
    everyone = torch.ones_like(rows["action_log_prob"], dtype=torch.bool)
    mask: torch.Tensor = rows.get(MASK, everyone)
    return everyone & (mask if mask.dim() == everyone.dim() else mask[..., None])


if __name__ == "__main__":
    main(Config, build)
