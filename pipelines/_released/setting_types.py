from truestep.pipelines.settings.fields import *
