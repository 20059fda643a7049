"""Frames per second beside other libraries, on one core: python benchmarks/speed.py [A B ...]

Each contender is a process that trains briefly whenever its turn comes, so that a noisy machine
slows them all alike. A ratio is the median of each round's. The peers are installed in environments
of their own. JaxMARL's baseline is not in its package: clone github.com/FLAIROx/JaxMARL, and name
the folder in the JAXMARL environment variable.
"""

import argparse
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from truestep.components.tables import format_table

HERE = Path(__file__).resolve().parent
PEERS = {
    "baselines": [
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.2",
        "sbx-rl==0.28.0",
        "jax==0.10.2",
        "gymnasium==1.4.0",
        "mujoco==4.2.0",
        "imageio",
    ],
    "benchmarl": ["benchmarl==1.5.2", "vmas==1.5.2"],
    "jaxmarl": ["jaxmarl==0.2.0", "distrax", "optax", "hydra-core"],
}
# The label, the environment, and the script with its first arguments.
CONTENDERS = {
    "Truestep": (None, "run_truestep.py", "default"),
    "Truestep --no-compile": (None, "run_truestep.py", "eager"),
    "Stable-Baselines3": ("baselines", "run_baselines.py", "stable_baselines3"),
    "SB3-contrib": ("baselines", "run_baselines.py", "sb3_contrib"),
    "SBX": ("baselines", "run_baselines.py", "sbx"),
    "BenchMARL": ("benchmarl", "run_benchmarl.py", "-"),
    "JaxMARL": ("jaxmarl", "run_jaxmarl.py", "-"),
    "plain TorchRL": (None, "run_torchrl.py", "-"),
    "simulator alone": (None, "run_simulator.py", "-"),
}
_TRUESTEP = ["Truestep", "Truestep --no-compile"]
_GYMNASIUM = ["Stable-Baselines3", "SBX", *_TRUESTEP]
_VMAS = ["BenchMARL", *_TRUESTEP, "simulator alone"]
ENTRANTS = {
    "A": [*_GYMNASIUM, "plain TorchRL", "simulator alone"],
    "B": [*_GYMNASIUM, "plain TorchRL", "simulator alone"],
    "C": [*_GYMNASIUM, "simulator alone"],
    "D": _VMAS,
    "E": _VMAS,
    "transport": _VMAS,
    "flocking": _VMAS,
    "own": _TRUESTEP[::-1],
    "F1": ["simulator alone", *_TRUESTEP],
    "F2": ["simulator alone", *_TRUESTEP],
    "spread-16": ["JaxMARL", *_TRUESTEP],
    "spread-512": ["JaxMARL", *_TRUESTEP],
    "ppo-vector": ["Stable-Baselines3", *_TRUESTEP],
    "ppo-lstm": ["SB3-contrib", *_TRUESTEP],
    "dqn": ["Stable-Baselines3", *_TRUESTEP],
    **{name: ["BenchMARL", *_TRUESTEP] for name in ("mappo-gru", "maddpg", "masac", "qmix")},
}
_SHORT_TURNS = ("A", "B", "C", "spread-16", "ppo-vector", "dqn")


def python_of(environment: str | None) -> Path:
    if environment is None:
        return Path(sys.executable)
    folder = HERE / ".peers" / environment
    python = folder / "bin" / "python"
    installed, wanted = folder / "installed", " ".join(PEERS[environment])
    if not installed.exists() or installed.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        torch = next(
            x for x in (HERE.parent / "constraints.txt").read_text().split() if "torch==" in x
        )
        steps = [[torch], [torch, *PEERS[environment]]]
        for packages in [PEERS[environment]] if environment == "jaxmarl" else steps:
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        installed.write_text(wanted)
    return python


class Contender:
    def __init__(self, label: str, workload: str, scratch: str, cold: bool) -> None:
        environment, script, variant = CONTENDERS[label]
        command = [python_of(environment), HERE / "contenders" / script, workload, variant]
        variables = {
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "TQDM_DISABLE": "1",
            "PYTHONWARNINGS": "ignore",
        }
        if cold:  # Start-up then includes the whole of compiling.
            variables |= {"TORCHINDUCTOR_CACHE_DIR": scratch, "TRUESTEP_CACHE": scratch}
        began = time.perf_counter()
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=scratch,
            env=os.environ | variables,
        )
        self.label, self.rates, self.peak = label, [], self._answer()["peak_mib"]
        self.start_up = time.perf_counter() - began

    def _answer(self) -> dict:
        for line in self.process.stdout:
            if line.startswith('{"rate"'):
                return json.loads(line)
        raise SystemExit(f"{self.process.args} failed")

    def take_turn(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)
        answer = self._answer()
        self.rates.append(answer["rate"])
        self.peak = answer["peak_mib"]


def race(workload: str, rounds: int, seconds: float, only: list[str] | None, cold: bool) -> str:
    labels = [label for label in ENTRANTS[workload] if not only or label in only]
    with tempfile.TemporaryDirectory() as scratch:
        contenders = []
        try:
            contenders += (Contender(label, workload, scratch, cold) for label in labels)
            for _ in range(rounds):
                for contender in contenders:
                    contender.take_turn(seconds)
        finally:
            for contender in contenders:
                contender.process.kill()
                contender.process.wait()
    rows = [
        [f"Workload {workload}", "frames/s", "range", f"x {labels[0]}", "start-up s", "peak MiB"]
    ]
    for one in contenders:
        rate, spread = statistics.median(one.rates), f"{min(one.rates):,.0f}-{max(one.rates):,.0f}"
        ratio = statistics.median(map(operator.truediv, one.rates, contenders[0].rates))
        cells = f"{rate:,.0f}", spread, f"{ratio:.2f}", f"{one.start_up:.0f}"
        rows.append([one.label, *cells, f"{one.peak:,.0f}"])
    return format_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(ENTRANTS))
    parser.add_argument("--rounds", type=int, help="by default 21, or 5 where turns are long")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least that a turn lasts")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    parser.add_argument("--cold", action="store_true", help="with an empty cache of compiled code")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in options.workloads:
        rounds = options.rounds or (21 if name in _SHORT_TURNS else 5)
        print(
            race(name, rounds, options.seconds, options.only, options.cold), end="\n\n", flush=True
        )
