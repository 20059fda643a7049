"""An exploration bonus for an on-policy learner, from the settings."""

from truestep.components import E3B, ICM, Encoder, ICMLoss, InverseDynamicsLoss, SetupError, Spaces
from truestep.components.networks.encoder import default_network
from truestep.components.stages.advantages import Advantages
from truestep.components.state.seeding import RandomStream
from truestep.pipelines import Learner, Run
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.stages import GroupView, flatten_time
from truestep.recipes.parts.networks import make_preprocessor
from truestep.recipes.parts.updates import OPTIMIZERS
from truestep.recipes.settings import OnPolicySettings

_KINDS = {"e3b": (E3B, InverseDynamicsLoss), "icm": (ICM, ICMLoss)}


def add_curiosity(run: Run, config: OnPolicySettings, spaces: Spaces, learner: Learner) -> None:
    """If `curiosity` is set, put its stage before the advantages and its loss in the stepper.

    Its networks, their optimizer and their random numbers are its own. So it reaches the policy
    through the reward alone.
    """
    if learner.stepper is None or config.curiosity is None:
        return
    place = _place_for_stage(learner, spaces)
    make_stage, make_loss = _KINDS[config.curiosity]
    with RandomStream(run.seed("curiosity")).active():
        encoder = Encoder(
            make_preprocessor(run, config, spaces, "actor"),
            default_network(config.hidden_sizes, config.activation),
            agents=spaces.agents,
            share_parameters=config.one_network_per_group,
        )
        loss = make_loss(encoder, spaces.action, allow_one_hot=True).to(run.device)
    if config.curiosity == "e3b":
        size, count = encoder.out_features, config.num_envs * (spaces.agents or 1)
        what = f"curiosity: e3b's {count:,} matrices of {size:,} by {size:,}"
        advice = "Lower num_envs or the last of hidden_sizes."
        require_memory(8 * size**2 * count // run.ranks.size, what, advice)

    optimizer = OPTIMIZERS["adam"](loss.parameters())
    learner.stepper.add_loss("curiosity", loss, optimizer)
    learner.stepper.schedule(optimizer, "lr", config.curiosity_lr, name="lr/curiosity")
    stage = make_stage(
        loss,
        config.curiosity_weight,
        clocks=learner.stepper.clocks,
        chunk_size=config.micro_batch_size,
        ranks=run.ranks,
    )
    learner.stages.insert(place, stage)


def _place_for_stage(learner: Learner, spaces: Spaces) -> int:
    """Just before the advantages, or if there are none, as early as a group's view allows."""
    if not learner.stages:
        if spaces.agents is not None:
            raise SetupError("add_curiosity needs a group's stages, beginning with its GroupView")
        learner.stages = [flatten_time]  # A pipeline puts that in only where there is no stage.
    places = [i for i, stage in enumerate(learner.stages) if isinstance(stage, Advantages)]
    return places[0] if places else int(isinstance(learner.stages[0], GroupView))
