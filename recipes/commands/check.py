"""`truestep check`."""

import sys
import textwrap
from collections.abc import Sequence

from truestep.components.errors import SetupError
from truestep.pipelines.cli.flags import Parser
from truestep.pipelines.settings.files import parse


def main(argv: Sequence[str]) -> None:
    """Say what is wrong with a scenario or an environment."""
    parser = Parser("truestep check", main.__doc__)
    parser.add_argument("env", help="as the setting env: for VMAS, PettingZoo or Gymnasium")
    parser.add_argument(
        "--env-kwargs", "--env_kwargs", default="{}", metavar="YAML", help="as in '{n_agents: 3}'"
    )
    parser.add_argument("--steps", type=int, default=50, help="the length of each trial [50]")
    parser.add_argument("--discrete", action="store_true", help="give a scenario discrete actions")
    parser.add_argument("--no-compile", action="store_true", help="do not try to compile its step")
    options = parser.parse_args(argv)
    kwargs = parse(options.env_kwargs, "--env-kwargs")
    if not isinstance(kwargs, dict):
        raise SetupError("--env-kwargs takes a mapping, as in '{n_agents: 3}'")

    from truestep.components.envs.checks.findings import Verdict
    from truestep.components.envs.checks.suites import check_env

    findings = check_env(
        options.env,
        kwargs,
        steps=options.steps,
        continuous_actions=not options.discrete,
        compile=not options.no_compile,
    )
    problems = 0
    for found in findings:
        problems += found.verdict is Verdict.PROBLEM
        # Paths stay whole, so that a terminal can open them.
        lines = textwrap.wrap(found.text, 90, break_long_words=False, break_on_hyphens=False)
        print(f"{found.verdict:9}" + f"\n{'':9}".join(lines), flush=True)
    if problems:
        print(f"{options.env} has {problems} problem{'s' if problems > 1 else ''}.")
        sys.exit(1)
    print(f"No problem was found in {options.env}.")
