from truestep.pipelines.sweep.space import *
