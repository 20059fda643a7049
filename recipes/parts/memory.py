"""The recurrent cells of an actor and a critic, from the settings."""

import copy

from torch import nn

from truestep.components.networks.cells import Cell, default_cell
from truestep.components.notices import notice
from truestep.components.optim.schedules import Schedule
from truestep.recipes.settings import OnPolicySettings


def actor_cell(config: OnPolicySettings, own: Cell | None) -> Cell | None:
    """The user's `own` cell, or else the one that the settings name, if any."""
    if own is not None:
        return own
    return None if config.memory is None else default_cell(config.memory, config.memory_size)


def critic_cell(config: OnPolicySettings, own: Cell | None) -> Cell | None:
    """A cell like the actor's. Only a learning group has one, so its settings are checked here."""
    cell = actor_cell(config, own)
    if cell is not None:
        _report_shortened_sequences(config)
    if own is not None:
        _report_miscounted_updates(config)
    return copy.deepcopy(cell) if isinstance(cell, nn.Module) else cell


def _report_shortened_sequences(config: OnPolicySettings) -> None:
    length = config.row_sizes(sequences=True).length
    if length < config.sequence_length and "sequence_length" in config.chosen():
        notice(
            f"sequence_length is {config.sequence_length}, but a rollout has only {length} steps, "
            "so no gradient reaches further back. Raise frames_per_batch, or lower num_envs."
        )


def _report_miscounted_updates(config: OnPolicySettings) -> None:
    """Durations were derived from the settings, which do not know of a cell given in Python."""
    assumed = config.length_in("updates")
    true = config.replace(memory="gru").length_in("updates")
    for name, value in config:
        in_updates = isinstance(value, Schedule) and value.clock == "updates"
        if in_updates and assumed != true and value.duration == assumed:
            notice(
                f"The schedule of {name} lasts {assumed:,} updates, but with memory= the run makes "
                f"{true:,}. Give the schedule that duration."
            )
