"""The stages of an on-policy learner, from the settings."""

from truestep.components import Critic
from truestep.components.stages.sequences import CriticMemory, Sequences
from truestep.pipelines import Run
from truestep.pipelines.stages import Stage, flatten_time
from truestep.recipes.parts.networks import make_advantages
from truestep.recipes.settings import OnPolicySettings


def make_stages(
    run: Run, config: OnPolicySettings, critic: Critic, count_masked: bool = False
) -> list[Stage]:
    """From a collected batch to rows with advantages: frames, or with memory sequences."""
    advantages = make_advantages(run, config, critic, count_masked)
    if critic.memory is None:
        return [advantages, flatten_time]
    length = config.row_sizes(sequences=True).length
    return [CriticMemory(critic, config.micro_batch_size), advantages, Sequences(length)]
