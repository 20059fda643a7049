from truestep.pipelines.records.origin import *
