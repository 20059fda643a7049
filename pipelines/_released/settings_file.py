from truestep.pipelines.settings.files import *
