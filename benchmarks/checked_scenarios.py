"""Check each scenario of VMAS, and print all but what passes.

python benchmarks/checked_scenarios.py [--no-compile] [NAME ...]
"""

import argparse

from truestep.components.compile.check import check_env
from truestep.components.envs.checks.player import Verdict
from truestep.components.envs.vmas.scenario import BUNDLED_SCENARIOS

STEPS = 6

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=BUNDLED_SCENARIOS)
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    for name in options.names:
        findings = list(check_env(name, steps=STEPS, compile=not options.no_compile))
        problems = sum(finding.verdict is Verdict.PROBLEM for finding in findings)
        print(f"{name}: {problems} problems", flush=True)
        for finding in findings:
            if finding.verdict is not Verdict.OK:
                print(f"  {finding.verdict}: {finding.text}", flush=True)
