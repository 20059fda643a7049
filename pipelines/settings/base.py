"""The settings that every run has, and how all settings are validated and resolved."""

import copy
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Clock, Schedule, schedule_to_dict
from truestep.components.user_code import split_reference
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.fields import (
    PathOrText,
    explain,
    is_as_usual,
    recordable,
    require_at_most,
)
from truestep.pipelines.settings.files import overlay, read_settings, require_shallow, with_path

_LARGEST_COUNT = 10**18  # Counts must fit torch's integers.


class RunSettings(BaseModel):
    """The settings that every run has, validated and frozen.

    A recipe's `Config` inherits from the subclasses that it needs, and declares its own settings
    as fields with docstrings. A name may be given as a dotted path, such as `lr.start`.

    Attributes:
        presets_file: Tuned settings by environment.
        fixed_settings: Those that a resumed run cannot change.
        group_settings: Those that may differ between agent groups.
        weight_settings: Those that change what weights mean, and must match for `init_from`.
        earlier_values: For each setting that was added after runs were stored, the value that
            gives their behaviour.

    A subclass lists only its own in the last four, which are joined with those of its bases.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )
    presets_file: ClassVar[Path | None] = None
    fixed_settings: ClassVar[frozenset[str]] = frozenset(
        {"env", "seed", "init_from", "preset", "behavior_version"}
    )
    group_settings: ClassVar[frozenset[str]] = frozenset({"init_from"})
    weight_settings: ClassVar[frozenset[str]] = frozenset()
    earlier_values: ClassVar[dict[str, Any]] = {
        "behavior_version": 1,
        "stop_at_return": None,
        "label": None,
        "loggers": (),
        "allow_unused": (),
    }
    _loop_settings: ClassVar[tuple[str, ...]] = ()

    env: str = "CartPole-v1"
    """A Gymnasium id, or for teams a VMAS scenario or package.module:name; or file.py:Name."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the environment."""
    max_episode_steps: PositiveInt | Literal["auto"] | None = None
    """Truncate episodes here, instead of at their own limit. auto is 100 in VMAS, and else null."""
    seed: NonNegativeInt = 0
    """The same seed gives the same run."""
    num_envs: PositiveInt = 8
    """Environments to collect from, over all ranks."""
    total_frames: PositiveInt | None = 100_000
    """Stop after the iteration that reaches this many environment steps."""
    total_episodes: PositiveInt | None = None
    """Stop after the iteration that reaches this many episodes. Alone, it lifts total_frames."""
    stop_at_return: float | None = None
    """Stop sooner, at the first evaluation whose mean return reaches this."""
    run_dir: PathOrText | None = None
    """Where the run is written. By default a new folder under runs/."""
    label: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The run's name in plots, tables and loggers."""
    loggers: tuple[Literal["wandb", "mlflow"], ...] = ()
    """Where else the metrics go, as in [wandb, mlflow]."""
    init_from: Path | None = None
    """Start from the weights of another run, or of one checkpoint file."""
    preset: bool = True
    """Start from the tuned settings for this environment, if the recipe has any."""
    device: str = "auto"
    """A torch device. auto picks CUDA where there is one."""
    threads: PositiveInt | None = Field(default=None, le=1024)
    """Torch's threads per process. By default 1, or with images this rank's share of the cores."""
    compile: bool | Literal["auto"] = "auto"
    """Compile acting, updates and VMAS's step. auto does where the run is long enough to gain."""
    allow_unused: tuple[str, ...] = ()
    """Names or patterns of layers that the gradient audit lets go without a gradient."""
    behavior_version: Literal[1, 2] = 2
    """With 1, networks and observations have the shapes that runs of format 1 hold."""

    eval_episodes: NonNegativeInt = 10
    """Episodes per evaluation. With 0, no second environment is made."""
    eval_every: NonNegativeInt | None = None
    """Frames between evaluations; by default a tenth of the run. With 0, only at the end."""
    eval_max_steps: PositiveInt = 10_000
    """Give up on an evaluation episode after this many steps, unless it has a time limit."""
    checkpoint_every: NonNegativeInt | None = None
    """Frames between checkpoints; by default a tenth of the run. With 0, only at the end."""
    keep_checkpoints: int = Field(default=3, ge=2)
    """How many of the latest checkpoints to keep, besides the best."""

    _from_preset: dict[str, Any] = PrivateAttr(default_factory=dict)
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    if not TYPE_CHECKING:  # Type checkers would accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            usage.note_read(name)
            return super().__getattribute__(name)

    def __eq__(self, other: object) -> bool:
        """By the settings alone, wherever each came from."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __init_subclass__(cls, defaults: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)

    @classmethod
    def __pydantic_init_subclass__(
        cls, defaults: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """`class Mine(Base, defaults={...})` changes defaults and keeps their checks and help."""
        for name, value in (defaults or {}).items():
            field = cls.__pydantic_fields__[name] = copy.copy(cls.model_fields[name])
            field.default, field.default_factory = value, None
            field.validate_default = isinstance(value, dict)  # It may spell a schedule.
        for name in ("fixed_settings", "group_settings", "weight_settings"):
            setattr(cls, name, frozenset().union(*(vars(b).get(name, ()) for b in cls.__mro__)))
        earlier: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            earlier |= vars(base).get("earlier_values", {})
        cls.earlier_values = earlier

    def __init__(self, **given: Any) -> None:
        cls = type(self)
        for name, value in given.items():
            require_shallow(name, value)
        preset = {k: v for k, v in cls._preset_for(given).items() if k not in given}
        if given.get("total_episodes") is not None and given.get("total_frames") is None:
            given["total_frames"] = None
            preset = {k: _over_episodes(v) for k, v in preset.items() if k != "total_frames"}
        values = {k: v for k, v in (preset | given).items() if "." not in k}
        for dotted in (name for name in given if "." in name):
            name, *path = dotted.split(".")
            field = cls.model_fields.get(name)
            whole = values.get(name, field and field.get_default(call_default_factory=True))
            whole = schedule_to_dict(whole) if isinstance(whole, Schedule) else whole
            values[name] = with_path(whole, path, given[dotted])
        try:
            with usage.recording_reads():  # Checking a setting is not using it.
                super().__init__(**values)
        except ValidationError as error:
            raise SetupError(explain(error, cls.model_fields)) from None
        self._from_preset, self._given = preset, given

    @classmethod
    def _preset_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        env = given.get("env", cls.model_fields["env"].default)
        wanted = str(given.get("preset", True)).lower() not in ("false", "no", "off", "0")
        if cls.presets_file is None or not wanted or not isinstance(env, str):
            return {}
        presets = read_settings(cls.presets_file)
        if ".py:" not in env and env not in presets:
            # Gymnasium's `module:id` names the same environment as `id`.
            env = env.rpartition(":")[2]
        preset: dict[str, Any] = presets.get(env) or presets.get(f"{env.partition('/')[0]}/*", {})
        return preset

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_odd_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = str(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and "bool" not in annotation:
            raise SetupError(f"is not a switch, but got {value}")
        is_count = "int" in annotation and "float" not in annotation and info.field_name != "seed"
        if is_count and isinstance(value, int | float) and value > _LARGEST_COUNT:
            raise SetupError(f"must be at most {_LARGEST_COUNT:.0e}")
        return value

    @field_validator("env_kwargs")
    @classmethod
    def _check_env_kwargs(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: recordable(name, value) for name, value in kwargs.items()}

    @model_validator(mode="after")
    def _require_an_end(self) -> Self:
        if self.total_frames is None and self.total_episodes is None:
            raise SetupError("the run has no end: set total_frames or total_episodes")
        return self

    @property
    def preset_names(self) -> list[str]:
        """The settings whose values come from a preset."""
        return list(self._from_preset)

    @property
    def group_changes(self) -> dict[str, dict[str, Any]]:
        """The settings that differ for each agent group, by its name."""
        return {}

    def for_group(self, group: str) -> Self:
        """The settings as one agent group has them."""
        return self

    def require_same_parts_as(self, saved: Self) -> None:
        """Raise `SetupError` if a run with the `saved` settings cannot resume with these."""

    def memory_needs(self) -> dict[str, int]:
        """Lower bounds in bytes, by the setting that causes them, to refuse a run at once."""
        return {}

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some settings changed."""
        changed = type(self)(**overlay(dict(self), changes))
        changed._from_preset = {k: v for k, v in self._from_preset.items() if k not in changes}
        changed._given = overlay(self._given, changes)
        return changed

    def for_own_env(self, name: str) -> Self:
        """The settings for an environment that comes from Python, unless `env` was given too.

        The default environment's name and preset do not apply to it.
        """
        if "env" in self._given:
            return self
        as_given = type(self)(**self._given)
        plain, resolved = dict(as_given), dict(as_given.resolved())
        # As by `model_copy`, which goes past `__init__`.
        changed = {k: v for k, v in self if v != plain[k] and v != resolved[k]}
        return type(self)(**{"env": name} | overlay(self._given, changed))

    def was_given(self, name: str) -> bool:
        """Whether the setting was given, even if as its default."""
        return any(given.partition(".")[0] == name for given in self._given)

    def chosen(self) -> list[str]:
        """The settings that were given, for the run or for a group, and are not the usual ones."""
        given = dict.fromkeys(name.partition(".")[0] for name in self._given)
        usual = {
            n: f.get_default(call_default_factory=True) for n, f in type(self).model_fields.items()
        }
        preset, values = self._preset_for(dict(self)), dict(self)
        chosen = [
            n
            for n in given
            if not any(is_as_usual(values[n], x) for x in (usual[n], preset.get(n)))
        ]
        return chosen + self._chosen_for_groups()

    def _chosen_for_groups(self) -> list[str]:
        return []

    def account_for(self, reads: set[str]) -> None:
        """Speak up about each chosen setting that a recipe's `build` has not read."""
        # The loop reads its settings while it runs.
        usage.report_unread(
            type(self),
            set(self.chosen()) - reads - {*RunSettings.model_fields, *self._loop_settings},
        )

    def require_trainable(self) -> None:
        """Raise `SetupError` for settings that an earlier release stored but that cannot learn."""
        for name in ("num_envs", "eval_episodes"):
            require_at_most(name, getattr(self, name))
        if self.stop_at_return is not None and 0 in (self.eval_episodes, self.eval_every):
            raise SetupError(
                "stop_at_return needs evaluations, but eval_episodes or eval_every is 0"
            )

    def resolved(self) -> Self:
        """The settings with every derived value written out, as config.yaml holds them."""
        config = self.replace(**self._derived())
        config = config.replace(**{name: config.with_duration(name, v) for name, v in config})
        config._from_preset, config._given = self._from_preset, self._given
        return config

    def _derived(self) -> dict[str, Any]:
        tenth = math.ceil(self.total_frames / 10) if self.total_frames else 10_000
        derived: dict[str, Any] = {
            name: tenth
            for name in ("eval_every", "checkpoint_every")
            if getattr(self, name) is None
        }
        if reference := split_reference(self.env):
            derived["env"] = f"{reference[0]}:{reference[1]}"
        if self.init_from is not None:
            derived["init_from"] = self.init_from.expanduser().resolve()
        return derived

    def with_duration(self, name: str, value: Any) -> Any:
        """`value`, or if it is a schedule without a duration, one that lasts the whole run."""
        if not (isinstance(value, Schedule) and value.lacks_duration):
            return value
        duration = self.length_in(value.clock)
        if duration is None:
            whose = "the preset's" if name in self._from_preset else "the"
            raise SetupError(
                f"{name}: the run's length in {value.clock} is not known beforehand, so {whose} "
                "schedule needs a duration"
            )
        if value.warmup >= duration:
            raise SetupError(f"{name}: the warmup outlasts the run's {duration} {value.clock}")
        return dataclasses.replace(value, duration=duration)

    def length_in(self, clock: Clock) -> int | None:
        """The run's length on a clock, if it is known beforehand."""
        if clock == "episodes":
            return self.total_episodes
        if clock == "frames" or self.total_frames is None:
            return self.total_frames
        iterations = math.ceil(self.total_frames / self.iteration_frames)
        return iterations if clock == "iterations" else self._updates_in(iterations)

    @property
    def iteration_frames(self) -> int:
        """Frames per iteration, over all ranks."""
        raise NotImplementedError

    def _updates_in(self, iterations: int) -> int | None:
        return None

    def rows_learnt_from(self, frames: int) -> float:
        """How many go through the losses while so many frames are collected."""
        return 0

    def _whole_steps(self, frames: int) -> int:
        return math.ceil(frames / self.num_envs) * self.num_envs

    def to_data(self) -> dict[str, Any]:
        """Every setting but `run_dir`, as plain data."""
        data = self.model_dump(mode="json", exclude={"run_dir"})
        return data | {"env_kwargs": copy.deepcopy(self.env_kwargs)}


def _over_episodes(value: Any) -> Any:
    """A preset's schedule that is to last the whole run, where that is measured in episodes."""
    is_schedule = isinstance(value, dict) and "kind" in value
    if is_schedule and not value.keys() & {"clock", "duration", "warmup"}:
        return value | {"clock": "episodes"}
    return value
