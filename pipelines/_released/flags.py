from truestep.pipelines.settings.flags import *
