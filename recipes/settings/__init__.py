"""The settings that several recipes share. Each recipe's own are in its file."""

from truestep.recipes.settings.off_policy import OffPolicySettings as OffPolicySettings
from truestep.recipes.settings.off_policy import OffPolicyTeamSettings as OffPolicyTeamSettings
from truestep.recipes.settings.off_policy import QLearningSettings as QLearningSettings
from truestep.recipes.settings.off_policy import SACSettings as SACSettings
from truestep.recipes.settings.off_policy import TargetSettings as TargetSettings
from truestep.recipes.settings.off_policy import TD3Settings as TD3Settings
from truestep.recipes.settings.on_policy import OnPolicySettings as OnPolicySettings
from truestep.recipes.settings.on_policy import PPOSettings as PPOSettings
from truestep.recipes.settings.on_policy import SingleAgentSettings as SingleAgentSettings
from truestep.recipes.settings.on_policy import VmasSettings as VmasSettings
from truestep.recipes.settings.shared import PRESETS as PRESETS
from truestep.recipes.settings.shared import GroupNetworkSettings as GroupNetworkSettings
from truestep.recipes.settings.shared import GymnasiumSettings as GymnasiumSettings
from truestep.recipes.settings.shared import Settings as Settings
from truestep.recipes.settings.shared import TeamSettings as TeamSettings
