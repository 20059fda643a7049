"""Comparing runs. Their logs are written by hand, so that each number has one right answer."""

import csv
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from torch import nn

from truestep.components import SetupError
from truestep.pipelines.experiments.reports.compare import compare_runs
from truestep.pipelines.experiments.reports.figures import draw
from truestep.pipelines.experiments.reports.naming import short_labels
from truestep.pipelines.experiments.reports.tables import Estimate, Table
from truestep.pipelines.logging.plots import changing_metrics
from truestep.pipelines.runs.fingerprint import fingerprint
from truestep.recipes import mappo, ppo
from truestep.recipes.command import main

from helpers import SMALL_PPO, run_process
from stored_logs import stored

HOSTILE = [
    r"$x_1^2$ & 100% #1 {a} \input{b} ~<|>",
    "[first] *a* `b` --c \"d\" 'e' !`",
    "=1+1",
    "λ=0.9 é ð 試験 🙂",
    "two\nlines",
    "_",
]


def two_methods_on_two_tasks():
    finals = {
        ("ppo", "CartPole-v1"): [10, 6],
        ("a2c", "CartPole-v1"): [4, 8],
        ("ppo", "Acrobot-v1"): [-100, -200],
        ("a2c", "Acrobot-v1"): [-400, -300],
    }
    for (recipe, env), own in finals.items():
        for seed, final in enumerate(own):
            stored(recipe, [0 if final > 0 else -500, final], env=env, seed=seed)


def test_scores_are_normalised_by_task_and_aggregated():
    two_methods_on_two_tasks()
    found = compare_runs("runs")
    assert (found.methods, list(found.tasks)) == (["ppo", "a2c"], ["CartPole-v1", "Acrobot-v1"])
    assert found.scores["a2c"]["Acrobot-v1"].tolist() == [-400, -300]
    assert found.normalized["ppo"]["CartPole-v1"].tolist() == [1, 0.6]
    assert found.normalized["a2c"]["Acrobot-v1"].tolist() == [0.25, 0.5]
    assert found.iqm["ppo"].value == pytest.approx((0.75 + 1) / 2)
    assert found.iqm["a2c"].value == pytest.approx((0.4 + 0.5) / 2)
    assert found.improvement["ppo", "a2c"].value == pytest.approx((3 / 4 + 1) / 2)
    assert found.improvement["a2c", "ppo"].value == pytest.approx(1 / 8)
    assert found.overall_curves["ppo"].value.tolist() == pytest.approx([0, 0.875])
    assert found.profiles["a2c"].value[found.profiles["a2c"].x.searchsorted(0.45)] == 0.5

    assert compare_runs("runs", minimize=True).improvement["ppo", "a2c"].value == 1 / 8
    own = compare_runs("runs", ranges={"Pole": (0, 20)}, labels={"CartPole-v1": "Pole", "ppo": "P"})
    assert own.normalized["P"]["Pole"].tolist() == [0.5, 0.3]


@pytest.mark.slow
def test_the_command_writes_every_format(capsys):
    two_methods_on_two_tasks()
    main(["compare", "runs", "--plot=f/a.pdf", "--plot=f/a.svg", "--table=t.csv", "--table=t.md"])
    assert "P(beats ppo)" in capsys.readouterr().out
    names = ["a", "a-improvement", "a-iqm", "a-profiles"]
    assert sorted(file.stem for file in Path("f").glob("*.pdf")) == names
    assert b"/Type3" not in Path("f/a.pdf").read_bytes()
    assert ElementTree.parse("f/a.svg").getroot().get("width") == "234pt"
    with Path("t.csv").open() as file:
        rows = {row["train/return"]: row for row in csv.DictReader(file)}
    assert [float(rows["Acrobot-v1"][f"ppo{end}"]) for end in ("", " low", " high")] == [
        -150,
        -200,
        -100,
    ]
    assert float(rows["P(beats a2c)"]["ppo"]) == 0.875
    assert (
        "| Acrobot-v1 | 200 | **-150** [-200, -100] | -350 [-400, -300] |"
        in Path("t.md").read_text()
    )


def test_a_method_has_one_colour_and_the_legend_covers_no_data():
    two_methods_on_two_tasks()
    stored("a2c", env="MountainCar-v0")
    figure = draw(compare_runs("runs"))["curves"]
    FigureCanvasAgg(figure).draw()
    (legend,) = figure.legends
    _, of_a2c = (handle.get_color() for handle in legend.legend_handles)
    assert [axes.lines[-1].get_color() for axes in figure.axes] == [of_a2c] * 4
    assert not any(legend.get_window_extent().overlaps(a.get_tightbbox()) for a in figure.axes)


def test_runs_of_different_lengths_are_compared_at_a_common_point(caplog):
    stored("ppo", [1, 2, 3], total_frames=300)
    stored("a2c", [10, 30, 90], every=200, total_frames=600)
    stored("a2c", [0, 8], every=200, total_frames=400, seed=1)
    stored("a2c", [], seed=2, done=False)
    found = compare_runs("runs")
    assert found.tasks["CartPole-v1"].at == 300
    assert found.scores["a2c"]["CartPole-v1"].tolist() == [20, 4]
    assert found.tasks["CartPole-v1"].best == 20
    assert "compared at 300 frames, where runs/0 ends" in caplog.text
    assert "no value of train/return: runs/3" in caplog.text

    by_time = compare_runs("runs", against="seconds", at=50)
    assert (by_time.methods, by_time.scores["a2c"]["CartPole-v1"].tolist()) == (["a2c"], [60])
    assert "no value at 50 seconds: runs/0 and 1 other run" in caplog.text


def test_the_last_value_holds_to_the_end_only_of_a_finished_run():
    stored("ppo", [5, None, None])
    assert compare_runs("runs").tasks["CartPole-v1"].at == 300
    stored("a2c", [5, 6, None], done=False)
    assert compare_runs("runs").tasks["CartPole-v1"].at == 200


def test_a_long_log_is_averaged_and_not_sampled():
    stored(returns=[0, 2] * 500)
    assert compare_runs("runs").curves["CartPole-v1"]["ppo"].value == pytest.approx(1, abs=0.21)


@pytest.mark.slow
def test_several_processes_read_each_run_s_own_log():
    for seed in range(16):
        stored(returns=[seed], seed=seed)
    assert compare_runs("runs", processes=2).scores["ppo"]["CartPole-v1"].tolist() == [*range(16)]


def test_a_log_is_read_however_it_was_written():
    log = stored(returns=[1, 2]).path / "metrics.jsonl"
    rows = [{"a,b/return": 0} | json.loads(line) for line in log.read_text().splitlines()]
    lines = [json.dumps(dict(reversed(row.items())), separators=(",", ":")) for row in rows]
    torn = '{"iteration": 3, "frames": 300, "train/return": 12, "l'
    log.write_bytes("\r\n".join([*lines, torn]).encode())
    assert compare_runs("runs").scores["ppo"]["CartPole-v1"].tolist() == [2]


LINEAR = {"kind": "linear", "start": 0.1, "end": 0}
ACROBOT = {"env": "Acrobot-v1", "total_frames": 5000}


@pytest.mark.parametrize(
    ("runs", "methods"),
    [
        ([{"lr": 0.1}, {"lr": 0.2}], ["lr=0.1", "lr=0.2"]),
        ([{}, {"recipe": "a2c", "lr": 0.1}], ["ppo", "a2c"]),
        ([{}, {"target_kl": 0.1}], ["ppo", "ppo target_kl=0.1"]),
        ([{}, {"preset": False}], ["ppo", "ppo preset=False"]),
        ([{"label": "Ours"}, {"label": "Ours", "seed": 1}, {}], ["Ours", "ppo"]),
        # One label does not make two configurations one method.
        (
            [{"label": "A", "gamma": 0.1}, {"label": "A", "gamma": 0.2}],
            ["A gamma=0.1", "A gamma=0.2"],
        ),
        # How a run is carried out tells methods apart only if nothing else does.
        ([{}, {"seed": 1, "compile": True, "threads": 2}], ["ppo"]),
        ([{}, {"compile": True}], ["ppo", "ppo compile=True"]),
        ([{"seed": n, "init_from": f"first/seed-{n}"} for n in (0, 1)], ["ppo"]),
        # Settings that were tuned for a task do not.
        ([{}, {"gamma": 0.5} | ACROBOT], ["ppo"]),
        (
            [
                {"env": env} | own
                for env in ("Hopper-v5", "Pendulum-v1")
                for own in ({}, {"gamma": 0.5})
            ],
            ["ppo", "ppo gamma=0.5"],
        ),
        ([{}, {"gamma": 0.5}, ACROBOT, {"gamma": 0.5} | ACROBOT], ["gamma=0.99", "gamma=0.5"]),
        (
            [{"lr": lr} | task for task in ({}, ACROBOT) for lr in (0.5, LINEAR)],
            ["lr=0.5", "lr=linear"],
        ),
    ],
)
def test_what_counts_as_a_method(runs, methods):
    for settings in runs:
        stored(**settings)
    found = compare_runs("runs")
    assert found.methods == methods
    assert found.shared_tasks == list(found.tasks)


def test_what_a_name_leaves_out_is_said(capsys):
    stored("mappo")
    stored("ippo", lr=0.1)
    main(["compare", "runs"])
    assert "ippo also has lr=0.1\n" in capsys.readouterr().out


def test_what_was_tuned_for_one_task_is_said():
    stored("mappo", env="balance", gamma=0.5)
    stored("mappo", env="navigation", total_frames=6000)
    assert compare_runs("runs").notes == {"mappo": ["gamma=0.5 on balance"]}


TWO_GROUPS = {"recipe": "mappo", "keys": ("prey/train/return", "hunter/train/return")}


@pytest.mark.parametrize(
    ("runs", "caveat"),
    [
        ([{"lr": 0.1}, {"lr": 0.2}], None),
        ([TWO_GROUPS | {"lr": lr} for lr in (0.1, 0.2)], "count as separate tasks"),
        ([{}, {"curriculum": {"length": 9}}], "have different curricula"),
        ([{"returns": [1, None, None]}], "runs/0 last logged train/return at 100 frames"),
    ],
)
def test_what_would_mislead_is_warned_of(runs, caveat, caplog):
    for settings in runs:
        stored(**settings)
    compare_runs("runs")
    assert [caveat in message for message in caplog.messages] == ([True] if caveat else [])


def test_a_copy_is_no_further_seed_and_a_task_that_one_method_lacks_is_not_aggregated(caplog):
    two_methods_on_two_tasks()
    shutil.copytree("runs/0", "runs/copy")
    stored("ppo", [0, 1000], env="MountainCar-v0")
    found = compare_runs("runs")
    assert len(found.scores["ppo"]["CartPole-v1"]) == 2
    assert found.iqm["ppo"].value == pytest.approx(0.875)
    assert "runs/copy is left out" in caplog.text
    assert "MountainCar-v0 is left out of the aggregates: it has no run of a2c" in caplog.text


def test_each_group_of_a_task_is_a_task():
    stored("mappo", env="simple_tag", keys=("prey/train/return", "hunter/train/return"))
    for agents in (3, 10):
        stored("mappo", keys=("agents/train/return",), env_kwargs={"n_agents": agents, "x": 1})
    tasks = ["simple_tag (prey)", "simple_tag (hunter)", "navigation n_agents=3"]
    assert list(compare_runs("runs").tasks) == [*tasks, "navigation n_agents=10"]
    assert list(compare_runs("runs", "prey/train/return").tasks) == ["simple_tag"]


def test_every_run_can_be_given_a_name_of_its_own():
    folders = [stored(), stored(seed=1), stored("a2c"), stored(label="Ours")]
    assert short_labels(folders) == ["ppo seed 0", "ppo seed 1", "a2c", "Ours"]


def test_runs_with_different_swapped_parts_are_different_methods(no_export):
    for seed, width in enumerate([3, 3, 5]):
        config = ppo.Config(**SMALL_PPO, total_frames=64, seed=seed, run_dir=f"runs/{seed}")
        list(ppo.build(config, encoder=lambda space, width=width: nn.Linear(4, width)))
    scores = compare_runs("runs", "grad_norm").scores
    assert {method: len(own["CartPole-v1"]) for method, own in scores.items()} == {
        "encoder=own (1)": 2,
        "encoder=own (2)": 1,
    }


def test_a_fingerprint_sees_architectures_but_not_weights_or_seeds():
    def factory(config):
        return lambda space: nn.Linear(4, config.hidden_sizes[0])

    class Env(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(2)

    def different_parts(seed):
        torch.manual_seed(seed)
        return [
            *(nn.Sequential(nn.Linear(3, n), act()) for n in (4, 5) for act in (nn.Tanh, nn.ReLU)),
            *(partial(torch.optim.SGD, momentum=momentum) for momentum in (0.8, 0.9)),
            *(factory(ppo.Config(hidden_sizes=(n,), seed=seed)) for n in (4, 5)),
            lambda: gymnasium.make("CartPole-v1").reset(seed=seed),
            lambda: gymnasium.make("Acrobot-v1").reset(seed=seed),
            {"agent": nn.LazyLinear(3)},
            Env,
        ]

    first, second = ([fingerprint(part) for part in different_parts(seed)] for seed in (0, 1))
    assert first == second
    assert len(set(first)) == len(first)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--plot=a.jpg"], "must end in .png, .pdf or .svg"),
        (["--table=a.xlsx"], "must end in .csv, .tex or .md"),
        (["--metric=train/retrun"], "did you mean 'train/return'"),
        (["--at=1e9"], "no run has a value"),
        (["--at=nan"], "positive number"),
        (["--width=0"], "from 2 to 20 inches"),
        (["--label", "pp", "X"], "did you mean 'ppo'"),
        (["--label", "ppo", "a2c"], "would have one label"),
        (["--range", "CartPole", "0", "1"], "did you mean 'CartPole-v1'"),
        (["--range", "CartPole-v1", "1", "1"], "two different"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(argv, message, capsys):
    stored("ppo")
    stored("a2c")
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "runs", *argv])
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_a_file_that_cannot_be_written_is_named():
    Path("file").touch()
    with pytest.raises(SetupError, match=r"cannot write file/t\.md"):
        Table(["a"], []).save("file/t.md")


def test_users_text_stays_text_in_tables():
    table = Table(["name", "score"], [[text, Estimate(-1.5, -2, -1)] for text in HOSTILE])
    for suffix in ("csv", "md", "tex"):
        table.save(f"t.{suffix}")
    with Path("t.csv").open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    assert rows == [[text.replace("=1", "'=1"), "-1.5", "-2", "-1"] for text in HOSTILE]
    markdown = Path("t.md").read_text("utf-8").splitlines()[2:]
    assert [line.replace(r"\|", "").count("|") for line in markdown] == [3] * len(HOSTILE)
    assert r"\[first\] \*a\* \`b\`" in markdown[1]
    assert r"\$x\_1\textasciicircum{}2\$ \& 100\% \#1 \{a\}" in Path("t.tex").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_table_and_the_figures_compile_in_a_paper():
    for label in HOSTILE:
        stored(label=label, env=f"{label} task".replace(":", ""))
        stored(label=label)
    main(["compare", "runs", "--table=table.tex", "--plot=figure.pdf", "--plot=figure.svg"])
    ElementTree.parse("figure.svg")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\input{table}\includegraphics{figure}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]


@pytest.mark.slow
def test_comparing_needs_no_torch():
    stored()
    script = "import sys; from truestep.recipes.command import main; main(['compare', 'runs'])"
    result = run_process(sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules")
    assert result.returncode == 0, result.stderr


def test_a_run_s_curves_show_what_changes_with_the_returns_first():
    constant = {"a/lr": 0.1, "a/ppo/loss_entropy": 0.0, "a/train/return": 1}
    changing = [
        "a/grad_norm",
        "a/ppo/loss_critic",
        "a/info/hits",
        "a/ppo/kl_approx",
        "a/ppo/entropy",
    ]
    rows = [
        {"frames": n, "a/updates": n, "a/info/level": 0.3 + n * 1e-9, "a/eval/return": 2}
        | dict.fromkeys(changing, n)
        | constant
        for n in (1, 2)
    ]
    assert list(changing_metrics(rows).items()) == [
        ("a/return", ["a/train/return", "a/eval/return"]),
        *((key, [key]) for key in reversed(changing)),
    ]


def test_the_terminal_shows_the_time_left_and_says_if_no_policy_was_written(
    capsys, monkeypatch, no_export
):
    clock = iter(range(0, 10**6, 600))
    monkeypatch.setattr("truestep.pipelines.logging.console.monotonic", lambda: next(clock))
    ppo.build(ppo.Config(**SMALL_PPO, total_frames=64 * 4)).run()
    printed = capsys.readouterr().out
    assert "128 frames, 20 min left" in printed
    assert "The metrics and checkpoints are in" in printed
    assert "No policy was written" in printed


def test_the_best_result_is_bold():
    two_methods_on_two_tasks()
    for minimize, row in (
        (False, "| **8.0** [6.0, 10.0] | 6.0 [4.0, 8.0] |"),
        (True, "| 8.0 [6.0, 10.0] | **6.0** ["),
    ):
        table = compare_runs("runs", minimize=minimize).table()
        table.save("t.md"), table.save("t.tex")
        assert row in Path("t.md").read_text()
        assert Path("t.tex").read_text().count(r"\textbf") == 3


def test_a_curve_begins_with_the_untrained_policy(no_export):
    settings = SMALL_PPO | {"total_frames": 128, "eval_episodes": 3, "lr": 0.1}
    ppo.build(ppo.Config(**settings, run_dir="run")).run()
    untrained = ppo.build(ppo.Config(**settings)).evaluate()[""].mean()
    (line,) = draw(compare_runs("run", "eval/return"))["curves"].axes[0].lines
    assert line.get_xdata().tolist() == [0, 64, 128]
    assert line.get_ydata()[0] == pytest.approx(untrained) != line.get_ydata()[1]


def test_a_fixed_player_is_a_level_line_however_short_its_run(no_export):
    player = {"env": "balance", "played_by": "vmas.scenarios.balance:HeuristicPolicy"}
    sizes = {"num_envs": 2, "frames_per_batch": 10, "total_frames": 20, "max_episode_steps": 5}
    rows = list(
        mappo.build(mappo.Config(**player | sizes, eval_episodes=0, label="fixed", run_dir="fixed"))
    )
    stored("ippo", [1, 2, 3], keys=["agents/train/return"], env="balance", max_episode_steps=5)
    found = compare_runs(["fixed", "runs"])
    band, mean = (
        found.curves["balance"]["fixed"],
        sum(row["agents/train/return"] for row in rows) / 2,
    )
    assert (found.tasks["balance"].at, band.x.tolist()) == (300, [0, 300])
    assert band.value == pytest.approx([mean, mean])


def test_only_a_math_label_is_set_as_a_formula():
    two_methods_on_two_tasks()
    main(
        [
            "compare",
            "runs",
            "--table",
            "t.tex",
            "--math-label",
            "ppo",
            r"a_b $\lambda_1$",
            "--label",
            "a2c",
            "$x$",
        ]
    )
    assert r"a\_b $\lambda_1$ & \$x\$" in Path("t.tex").read_text()
    figure = draw(compare_runs("runs", math_labels={"ppo": "$x$"}, labels={"a2c": "$y$"}))["curves"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["$x$", r"\$y\$"]
    # Of three panels in two columns, the last fills its row.
    assert figure.axes[-1].get_subplotspec().colspan == range(2)
    with pytest.raises(SetupError, match="is no formula"):
        compare_runs("runs", math_labels={"ppo": r"$\nothing$"})
