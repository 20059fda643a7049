"""VMAS worlds whose step can be compiled."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from truestep.components.compile.vmas.step import CompiledStep
from truestep.components.compile.vmas.tracing import Subject
from truestep.components.envs.attributes import find_number
from truestep.components.envs.vmas.envs import EagerWorlds
from truestep.components.envs.vmas.reading import Key
from truestep.components.errors import SetupError


class VmasWorlds(EagerWorlds):
    """A batch of worlds of one scenario, with a random stream of its own.

    Agents whose names differ only in a final number, and whose spaces are equal, form a group.
    An `"active"` entry in a scenario's info becomes `(group, "active")`. A scenario that sets
    `batched_reset = True` has its finished worlds reset together.

    Args:
        scenario: A bundled scenario's name, a `path/to/file.py:Name`, or a scenario class.
        num_envs: How many worlds.
        seed, device: Of the worlds.
        max_episode_steps: Episodes are truncated, not terminated, after this many steps.
        continuous_actions, multidiscrete_actions: As in VMAS.
        scenario_kwargs: For the scenario's `make_world`. One that it does not use is an error.
        compile: Whether to step with a traced program wherever that gives the eager step's result.
        variable_attributes: Floats of the scenario that will be set between steps, such as
            "penalty" or "world.agents.0.mass". The compiled step takes them as inputs.
        spare_starts: Whether to keep the start states that a batched reset leaves over, for worlds
            that finish later. Starts have the same distribution, but are other draws.
        members: Groups of your own, each with the names of its agents.
        state: Whether to give the scenario's `state()`, if it has one, as "state".

    Attributes:
        compiled_step: None without `compile`. Its `given_up` says why, if all steps are eager.
    """

    def __init__(
        self,
        scenario: str | Callable[[], Any],
        num_envs: int,
        *,
        compile: bool = False,
        variable_attributes: Iterable[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(scenario, num_envs, **options)
        self._scalars = [find_attribute(self.scenario, path) for path in variable_attributes]
        self.compiled_step: CompiledStep | None = None
        if compile:
            self.compile()

    def compile(self, **options: Any) -> Any:
        """Switch to the compiled step. With options, this is TorchRL's `compile` instead.

        TorchRL takes the keyword `compile` out of every env's arguments, and calls this for it.
        """
        if options:
            return super().compile(**options)
        if self.compiled_step is None:
            subject = Subject(self._simulator, self._eager_step, self._random, self._scalars)
            self.compiled_step = CompiledStep(self._name, subject)
        return self

    def _eager_step(self, arguments: dict[Key, Tensor]) -> dict[Key, Tensor]:
        return super()._step_worlds(arguments)

    def _step_worlds(self, arguments: dict[Key, Tensor]) -> dict[Key, Tensor]:
        return (self.compiled_step or self._eager_step)(arguments)

    def save_simulators(self) -> Any:
        own = {} if self.compiled_step is None else {"compiled": self.compiled_step.state_dict()}
        return super().save_simulators() | own

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        observations = super().restore_simulators(state)
        if self.compiled_step is not None and "compiled" in state:
            self.compiled_step.load_state_dict(state["compiled"])
        return observations

    def _set_seed(self, seed: int | None) -> None:
        super()._set_seed(seed)
        if self.compiled_step is not None:
            self.compiled_step.begin_anew()


def find_attribute(scenario: Any, path: str) -> tuple[Any, str]:
    """The object in whose `vars` a number such as "world.agents.0.radius" lies, and its name."""
    owner, name = find_number([scenario], path)
    if not hasattr(owner, "__dict__"):
        raise SetupError(
            f"a compiled step cannot follow {path!r}; make it an attribute or a tensor"
        )
    value = getattr(owner, name)
    if isinstance(getattr(type(owner), name, None), property):
        if getattr(owner, f"_{name}", None) is not value:
            raise SetupError(f"{path!r} is a property; name what it sets")
        return owner, f"_{name}"
    setattr(owner, name, value)  # It may have been the class's so far.
    return owner, name
