"""Check each scenario of VMAS, and print all but what passes.

python benchmarks/checked_scenarios.py [NAME ...]
"""

import sys

from truestep.components.checking.findings import Verdict
from truestep.components.checking.suites import check_env
from truestep.components.envs.vmas_envs import BUNDLED_SCENARIOS

STEPS = 6

if __name__ == "__main__":
    for name in sys.argv[1:] or BUNDLED_SCENARIOS:
        findings = list(check_env(name, steps=STEPS))
        problems = sum(finding.verdict is Verdict.PROBLEM for finding in findings)
        print(f"{name}: {problems} problems")
        for finding in findings:
            if finding.verdict is not Verdict.OK:
                print(f"  {finding.verdict}: {finding.text}", flush=True)
