from truestep.pipelines.records.formats import FORMAT as FORMAT
from truestep.pipelines.records.formats import require_known_format as require_known_format
from truestep.pipelines.records.run_folder import *
