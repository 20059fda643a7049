"""Parts that several recipes make in the same way from their settings."""

from truestep.components.networks.encoder import Network as Network
from truestep.components.networks.memory import Cell as Cell
from truestep.recipes.parts.curiosity import add_curiosity as add_curiosity
from truestep.recipes.parts.losses import PPO_OPTIONS as PPO_OPTIONS
from truestep.recipes.parts.losses import ExtraLosses as ExtraLosses
from truestep.recipes.parts.losses import (
    refuse_parts_for_frozen_groups as refuse_parts_for_frozen_groups,
)
from truestep.recipes.parts.losses import with_auxiliary_losses as with_auxiliary_losses
from truestep.recipes.parts.networks import choose_actor as choose_actor
from truestep.recipes.parts.networks import make_actor as make_actor
from truestep.recipes.parts.networks import make_advantages as make_advantages
from truestep.recipes.parts.networks import make_critic as make_critic
from truestep.recipes.parts.networks import make_encoder as make_encoder
from truestep.recipes.parts.networks import make_group_actor as make_group_actor
from truestep.recipes.parts.networks import make_group_critic as make_group_critic
from truestep.recipes.parts.off_policy import make_explorers as make_explorers
from truestep.recipes.parts.off_policy import make_off_policy_actor as make_off_policy_actor
from truestep.recipes.parts.off_policy import make_off_policy_actors as make_off_policy_actors
from truestep.recipes.parts.off_policy import set_exploration_noise as set_exploration_noise
from truestep.recipes.parts.off_policy import with_other_groups as with_other_groups
from truestep.recipes.parts.own_actor import OwnActor as OwnActor
from truestep.recipes.parts.q_learning import make_q_actor as make_q_actor
from truestep.recipes.parts.q_learning import make_target_update as make_target_update
from truestep.recipes.parts.q_learning import q_loss_options as q_loss_options
from truestep.recipes.parts.q_values import make_group_q_values as make_group_q_values
from truestep.recipes.parts.q_values import make_q_values as make_q_values
from truestep.recipes.parts.replay import make_buffer as make_buffer
from truestep.recipes.parts.replay import make_storage as make_storage
from truestep.recipes.parts.replay import require_fitting_buffer as require_fitting_buffer
from truestep.recipes.parts.stages import make_stages as make_stages
from truestep.recipes.parts.updates import MakeOptimizer as MakeOptimizer
from truestep.recipes.parts.updates import make_optimizer as make_optimizer
from truestep.recipes.parts.updates import make_optimizers as make_optimizers
from truestep.recipes.parts.updates import make_stepper as make_stepper
from truestep.recipes.parts.updates import only_in as only_in
