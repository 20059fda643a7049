"""Resuming, playing and exporting a run from its folder."""

from truestep.pipelines.saved_runs.opened import evaluate as evaluate
from truestep.pipelines.saved_runs.resuming import resume as resume
