"""Restored VMAS worlds against the very ones that were saved, which never stopped."""

import collections
from functools import partial

import pytest
import torch

from truestep.components import VmasWorlds
from truestep.components.envs.batched import NotRestored

import odd_envs
from odd_envs import play, resumed, stored
from scenarios import Gather


def worlds(scenario, **options):
    return partial(VmasWorlds, scenario, 3, max_episode_steps=6, **options)


def test_football_resumes_exactly():
    make = partial(
        VmasWorlds, "football", 2, scenario_kwargs={"n_red_agents": 2, "n_blue_agents": 2}
    )
    assert resumed(make, 20, 3) == (True, [])


class Hoards(Gather):
    """Its rewards depend on state in many kinds of holders."""

    def make_world(self, batch_dim, device, **kwargs):
        world = super().make_world(batch_dim, device, **kwargs)
        self.by_agent = {agent: torch.zeros(batch_dim) for agent in world.agents}
        self.pair = (torch.zeros(batch_dim), 1)
        self.slotted, self.queue = odd_envs.Slotted(), collections.deque(maxlen=2)
        self.slotted.total = torch.zeros(batch_dim)
        self.met, self.growing = set(), []
        self.network = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.01, momentum=0.9)
        return world

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.table = torch.zeros(self.world.batch_dim, 2)
        self.column = self.table[:, 1]

    def post_step(self):
        super().post_step()
        self.pair = (self.pair[0] + 1, self.pair[1] + 1)
        self.slotted.total += 1
        self.table += 1
        self.queue.append(torch.rand(self.world.batch_dim))
        self.growing.append(odd_envs.Level(1.0))
        self.met ^= {self.world.agents[len(self.growing) % 3]}
        self.optimizer.zero_grad()
        self.network(torch.ones(1)).square().backward()
        self.optimizer.step()

    def reward(self, agent):
        self.by_agent[agent] = self.by_agent[agent] + agent.state.pos[:, 0]
        parts = [self.by_agent[agent], *self.pair, self.slotted.total, self.column, *self.queue]
        return sum(parts) + len(self.growing) + (agent in self.met) + self.network.bias.detach()


@pytest.mark.parametrize("before", [0, 8])
def test_state_in_any_holder_resumes_exactly(before):
    assert resumed(worlds(Hoards), before, 8, worlds(Hoards, seed=1)) == (True, [])


def test_a_batched_reset_keeps_the_other_worlds_rows_in_any_holder():
    class Counts(Gather):
        batched_reset = True

        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            self.by_agent = {agent: torch.zeros(2) for agent in self.world.agents}
            self.pair, self.slotted = odd_envs.Pair(torch.zeros(2), None), odd_envs.Slotted()
            self.slotted.total, self.queue = torch.zeros(2), collections.deque([torch.zeros(2)])

        def counts(self):
            return [*self.by_agent.values(), self.pair.first, self.slotted.total, *self.queue]

        def post_step(self):
            for count in self.counts():
                count += 1

    envs = VmasWorlds(Counts, 2)
    envs.restart()
    play(envs, 3)
    envs.restart(torch.tensor([False, True]))
    assert [count.tolist() for count in envs.scenario.counts()] == [[3, 0]] * 6


class Iterates(Gather):
    def make_world(self, *args, **kwargs):
        self.goals = iter(range(100))
        return super().make_world(*args, **kwargs)


def test_what_the_walk_cannot_reach_is_named():
    assert resumed(worlds(Iterates), 1, 1)[1] == ["scenario.goals (range_iterator)"]


def test_a_renamed_key_is_a_reason_and_no_traceback():
    class Renamed(Iterates):
        def state_dict(self):
            return {"goal": 1}

        def load_state_dict(self, state):
            self.goals = iter(range(state["next_goal"], 100))

    with pytest.raises(NotRestored, match="load_state_dict raised KeyError: 'next_goal'"):
        resumed(worlds(Renamed), 1)


class Queues(Gather):
    def make_world(self, *args, **kwargs):
        self.queue = collections.deque(maxlen=2)
        return super().make_world(*args, **kwargs)


def test_tensors_in_containers_come_back_on_the_world_s_device():
    from truestep.components.envs.vmas.state import ScenarioState
    from truestep.components.state.walk import walk

    first, second = (VmasWorlds(Queues, 2).scenario for _ in range(2))
    state = ScenarioState(first)
    meta = torch.device("meta")
    for place in walk({"scenario": second}):
        if isinstance(place.value, torch.device):
            place.set(meta)
    elsewhere = ScenarioState(second)
    first.queue.append((torch.ones(2), {"x": torch.ones(2)}))
    assert elsewhere.restore(stored(state.save())) == []
    assert second.world.device.type == "meta"
    assert second.queue[0][0].is_meta and second.queue[0][1]["x"].is_meta

    format_1 = {"links": [], "values": [((1, "drop_at"), 4)], "own": None}
    elsewhere.restore(format_1 | {"opaque": [((1, "queue"), [torch.ones(2)])]})
    assert second.queue[0].is_meta and second.drop_at == 4
