from truestep.pipelines.records.compare import *
