"""Train each scenario of VMAS for two iterations at the defaults: python benchmarks/scenarios.py

The tests do the same at a tiny size.
"""

import itertools
import sys
import tempfile

from truestep.components.envs.vmas.scenario import BUNDLED_SCENARIOS
from truestep.recipes import mappo

if __name__ == "__main__":
    names = sys.argv[1:] or BUNDLED_SCENARIOS
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            mappo.build(mappo.Config(env=name, run_dir=folder)) as pipeline,
        ):
            _, row = itertools.islice(pipeline, 2)
        skipped = sum(value for key, value in row.items() if key.endswith("skipped_updates"))
        assert skipped == 0, f"{name} skipped {skipped} updates"
        print(f"{name}: {row['frames']:,} frames in {row['seconds']:.0f} s", flush=True)
    print(f"All {len(names)} trained.")
