"""Playing an environment with random actions that can be repeated, and what a check finds."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from truestep.components.envs.actions import ActionLayout, gumbel
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.envs.trees import choose_rows
from truestep.components.state.seeding import RandomStream, derive_seed

_MOST_NAMES = 4


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    """
    Attributes:
        verdict: A problem spoils learning or its repetition. A note may well be intended.
        text: Full sentences, with the remedy where there is one.
    """

    verdict: Verdict
    text: str


def ok(text: str) -> Finding:
    return Finding(Verdict.OK, text)


def note(text: str) -> Finding:
    return Finding(Verdict.NOTE, text)


def problem(text: str) -> Finding:
    return Finding(Verdict.PROBLEM, text)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


Envs = TypeVar("Envs", bound=BatchedEnv)
Play = list[dict[str, Any]]
"""What each step gave."""

# VMAS's physics rounds a world's numbers differently with the contacts in other worlds.
_TOLERANCE = 1e-4


class Player(Generic[Envs]):
    """Makes and resets some environments, which then have global generators of their own.

    Args:
        global_seed: For those generators.
    """

    def __init__(self, make: Callable[[], Envs], global_seed: int = 0) -> None:
        self.random = RandomStream(global_seed)
        with self.random.active():
            self.envs = make()
        try:
            self.restart()
        except BaseException:
            self.envs.close()
            raise

    def restart(self, finished: Tensor | None = None) -> None:
        with self.random.active():
            self.seen = self.envs.restart(finished)

    def reseed(self) -> None:
        """From here on, any two players get the same random numbers."""
        self.random = RandomStream(1)
        with self.random.active():
            self.envs.set_seed(1)

    def play(
        self, steps: int, seed: int = 0, *, restarts: bool = True, astray: Tensor | None = None
    ) -> Play:
        """Take the actions that `seed` gives, or other ones in the environments `astray`."""
        results = []
        for step in range(steps):
            actions = self._actions(seed, step)
            if astray is not None:
                actions = choose_rows(astray, self._actions(seed, step, "astray"), actions)
            with self.random.active():
                self.seen = self.envs.advance(actions)
            results.append(copy.deepcopy(self.seen))
            if restarts and self.seen["done"].any():
                self.restart(self.seen["done"][:, 0])
        return results

    def _actions(self, seed: int, *purpose: object) -> dict[str, Any]:
        count, actions = self.envs.batch_size[0], {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, *purpose))
            for name, agent in self.envs.groups.items():
                seen = self.seen[name] if name else self.seen
                actions[name] = {"action": _random_action(agent, count, seen.get("action_mask"))}
        return actions.get("", actions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.envs.close()


def _random_action(agent: Spaces, count: int, mask: Tensor | None) -> Tree:
    layout = ActionLayout(agent.action)
    noise, indices = layout.draw_noise((count, *agent.agent_shape)), None
    if layout.choices:
        logits = torch.zeros(count, *agent.agent_shape, sum(layout.choices))
        indices = (layout.logits_by_choice(logits, mask) + gumbel(noise)).argmax(-1)
    return layout.to_action(noise.get("gaussian"), indices)


def agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(
        first.double(), second.double(), rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True
    )


def first_difference(
    first: Sequence[Mapping[str, Any]],
    second: Sequence[Mapping[str, Any]],
    rows: Tensor | slice = slice(None),
) -> str | None:
    """Such as "agents/reward at step 3", if two plays differ in the environments `rows`."""
    for step, (one, other) in enumerate(zip(first, second, strict=True), 1):
        for (name, a), (_, b) in zip(_entries(one), _entries(other), strict=True):
            if not agree(a[rows], b[rows]):
                return f"{name} at step {step}"
    return None


def all_copies_agree(seen: Mapping[str, Any]) -> bool:
    return all(agree(value, value[:1].expand_as(value)) for _, value in _entries(seen))


def _entries(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
