"""An exploration bonus for an on-policy learner, from the settings."""

from truestep.components import E3B, ICM, Encoder, ICMLoss, InverseDynamicsLoss, Spaces
from truestep.components.networks.encoder import default_network
from truestep.components.seeding import RandomStream
from truestep.pipelines import Learner, Run
from truestep.recipes.parts.networks import make_preprocessor
from truestep.recipes.parts.updates import OPTIMIZERS
from truestep.recipes.settings import OnPolicySettings

_KINDS = {"e3b": (E3B, InverseDynamicsLoss), "icm": (ICM, ICMLoss)}


def add_curiosity(run: Run, config: OnPolicySettings, spaces: Spaces, learner: Learner) -> None:
    """If `curiosity` is set, put its stage before the advantages and its loss in the stepper.

    Its networks, their optimizer and their random numbers are its own. So it reaches the policy
    through the reward alone.
    """
    if config.curiosity is None:
        return
    assert learner.stepper is not None and learner.advantage is not None
    make_stage, make_loss = _KINDS[config.curiosity]
    with RandomStream(run.seed("curiosity")).active():
        encoder = Encoder(
            make_preprocessor(run, config, spaces, "actor"),
            default_network(config.hidden_sizes, config.activation),
            agents=spaces.agents,
            share_parameters=config.one_network_per_group,
        )
        loss = make_loss(encoder, spaces.action).to(run.device)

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
    learner.stages.insert(learner.stages.index(learner.advantage), stage)
