from truestep.recipes.settings import GymnasiumSettings as GymnasiumSettings
from truestep.recipes.settings import OffPolicySettings as OffPolicySettings
from truestep.recipes.settings import OnPolicySettings as OnPolicySettings
from truestep.recipes.settings import VmasSettings as VmasSettings
