"""Compare each bundled scenario's compiled step with its plain one.

    python benchmarks/compiled_scenarios.py [SCENARIO ...] [--results FOLDER]

Two sets of worlds take the same steps in turns. Before each, the plain worlds are put into the
compiled worlds' state, so every difference is one step's. Each scenario's result is a file in the
folder, and a scenario that has one is not run again.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import torch
import vmas

from truestep.components import VmasWorlds
from truestep.components.envs.vmas.state import state_roots, world_tensors

WORLDS, STEPS, TOLERANCE = 60, 200, 1e-4
# A scenario that has fallen back has nothing to compare, and some take a second for a step.
STEPS_AFTER_GIVING_UP = 3


def leaves(tree):
    if isinstance(tree, dict):
        return [leaf for value in tree.values() for leaf in leaves(value)]
    return [tree]


def state(worlds):
    """Every tensor of the scenario that has a row for each world, by its path."""
    places = world_tensors(state_roots(worlds.scenario), WORLDS)
    return [place.value for place in sorted(places, key=lambda place: place.path)]


def difference(first, second):
    pairs = zip(first, second, strict=True)
    gaps = [torch.where(a == b, 0, (a.double() - b.double()).abs()) for a, b in pairs]
    both_nan = [a.isnan() & b.isnan() for a, b in zip(first, second, strict=True)]
    gaps = [
        gap[~skipped].nan_to_num(torch.inf) for gap, skipped in zip(gaps, both_nan, strict=True)
    ]
    return float(torch.cat(gaps).max())


def timed(worlds, actions):
    began = time.process_time()
    result = worlds.advance(actions)
    return result, time.process_time() - began


def has_contact(worlds):
    """Whether two bodies that can collide overlap in some world."""
    world = worlds.scenario.world
    return any(
        world.collides(a, b) and bool((world.get_distance(a, b) <= 0).any())
        for index, a in enumerate(world.entities)
        for b in world.entities[:index]
    )


def measure(name):
    torch.manual_seed(0)
    plain = VmasWorlds(name, WORLDS, max_episode_steps=80)
    compiled = VmasWorlds(name, WORLDS, max_episode_steps=80, compile=True, spare_starts=True)
    compiled.restart()
    step = compiled.compiled_step
    times, largest, resets, contacts, tracing = [], 0.0, 0, 0, 0.0
    for index in range(STEPS):
        if index % 10 == 0:  # Held for a while, so that agents get far enough to meet.
            actions = compiled.full_action_spec.rand()
        plain.restore_simulators(compiled.save_simulators())
        paths = len(step.state_dict()["paths"])
        expected, plain_time = timed(plain, actions)
        result, compiled_time = timed(compiled, actions)
        times.append((plain_time, compiled_time))
        if len(step.state_dict()["paths"]) > paths:
            tracing += compiled_time
        found, wanted = leaves(result) + state(compiled), leaves(expected) + state(plain)
        largest = max(largest, difference(found, wanted))
        contacts += has_contact(plain)
        finished = result["done"][:, 0].clone()
        finished[index % WORLDS] |= index % 7 == 6  # Some scenarios never end by themselves.
        if finished.any():
            compiled.restart(finished)
            resets += int(finished.sum())
        if step.given_up and index >= STEPS_AFTER_GIVING_UP:
            break
    return {
        "given_up": step.given_up,
        "steps": len(times),
        "compiled_steps": step.compiled_steps,
        "plain_ms": 1000 * statistics.median(plain for plain, _ in times),
        "compiled_ms": 1000 * statistics.median(compiled for _, compiled in times),
        "speed_up": statistics.median(plain / compiled for plain, compiled in times),
        "paths": len(step.state_dict()["paths"]),
        "compile_seconds": tracing,
        "difference": largest,
        "steps_with_contact": contacts,
        "resets": resets,
    }


def row(name, result):
    if result["given_up"]:
        folder = str(Path(vmas.__file__).parent / "scenarios") + "/"
        return f"| `{name}` | no: {result['given_up'].replace(folder, '')} |" + " |" * 7
    cells = [
        f"`{name}`",
        f"{result['compiled_steps']} of {result['steps']}",
        f"{result['plain_ms']:.1f}",
        f"{result['compiled_ms']:.2f}",
        f"{result['speed_up']:.0f}",
        f"{result['compile_seconds']:.1f}",
        f"{result['difference']:.0e}" if result["difference"] else "0",
        str(result["steps_with_contact"]),
        str(result["resets"]),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=[*vmas.scenarios, *vmas.mpe_scenarios])
    parser.add_argument("--results", type=Path, default=Path("runs/compiled_scenarios"))
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    describe = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()

    print(
        "| Scenario | Steps compiled | Plain, ms | Compiled, ms | Speed-up | Compiling, s "
        "| Largest difference | Steps with contact | Resets |"
    )
    print("|---" * 9 + "|")
    results = []
    for name in options.scenarios:
        file = options.results / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(name) | {"commit": commit}))
        results.append(json.loads(file.read_text()))
        print(row(name, results[-1]), flush=True)
    compiling = [result for result in results if not result["given_up"]]
    within = sum(result["difference"] <= TOLERANCE for result in compiling)
    commits = ", ".join(sorted({result["commit"] for result in results}))
    print(
        f"\n{len(compiling)} of {len(results)} compile, {within} within {TOLERANCE:g} ({commits})."
    )


if __name__ == "__main__":
    main()
