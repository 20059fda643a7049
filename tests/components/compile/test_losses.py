from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from truestep.components import Linear
from truestep.components.compile.stepper import CompiledStepper
from truestep.pipelines import resume
from truestep.recipes import ppo_inverse_dynamics, sac, td3

from helpers import SMALL_OFF_POLICY, SMALL_PPO, MeanProduct, assert_same_run, rows, take, weights

pytestmark = pytest.mark.usefixtures("no_export")


def eager_and_compiled(recipe, iterations, **settings):
    pipelines = [recipe.build(recipe.Config(**settings | {"compile": on})) for on in (False, True)]
    eager, compiled = (take(pipeline, iterations)[-1] | {"seconds": 0} for pipeline in pipelines)
    assert compiled.keys() == eager.keys()
    for key in (key for key in eager if eager[key] is not None):
        assert compiled[key] == pytest.approx(eager[key], rel=1e-6, abs=1e-9), key
    assert (weights(pipelines[0]) - weights(pipelines[1])).abs().max() < 1e-9
    stepper = pipelines[1].learner.stepper
    graphs = {name: one.graphs_made for name, one in stepper.backward.losses.items()}
    return graphs | {"whole updates": len(stepper.graphs)}


SCHEDULED = SMALL_PPO | {
    "total_frames": 256,
    "lr": Linear(0.03, 0),
    "clip_epsilon": Linear(0.2, 0.001),
    "entropy_coeff": Linear(0.5, 0),
}


@pytest.mark.slow
def test_ppo_compiles_to_the_eager_result_while_its_settings_change(float64):
    graphs = eager_and_compiled(ppo_inverse_dynamics, 4, **SCHEDULED, inverse_dynamics_weight=0)
    assert graphs == {"whole updates": 1}


@pytest.mark.slow
def test_ragged_accumulated_batches(float64, without_inductor):
    settings = SCHEDULED | {
        "minibatch_size": 24,
        "accumulate": 2,
        "env": "Pendulum-v1",
        "target_kl": 9,
    }
    graphs = eager_and_compiled(
        ppo_inverse_dynamics, 4, **settings, inverse_dynamics_weight=Linear(1, 0)
    )
    assert graphs == {"ppo": 2, "inverse_dynamics": 2, "early_stop": 2, "whole updates": 0}


@pytest.mark.parametrize("recipe", [sac, td3])
@pytest.mark.slow
def test_off_policy_losses_see_their_moving_targets(recipe, float64, without_inductor):
    graphs = eager_and_compiled(recipe, 3, **SMALL_OFF_POLICY, tau=0.3, normalize_observations=True)
    assert graphs == {"whole updates": 1 if recipe is sac else 2}


@pytest.mark.slow
def test_a_compiled_run_resumes(without_inductor):
    settings = SCHEDULED | {"compile": True, "checkpoint_every": 128}
    for name, iterations in (("whole", 4), ("broken", 3)):
        with ppo_inverse_dynamics.build(
            ppo_inverse_dynamics.Config(**settings, run_dir=name)
        ) as run:
            take(run, iterations)
    resume("broken").run()
    assert_same_run("whole", "broken")


class Custom(MeanProduct):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.beta = formula, 1.0

    def forward(self, batch):
        return TensorDict(loss=self.formula(self, self.w * batch["x"].mean()))


def gradients(formula, values, prepare=lambda stepper, loss: None):
    loss, found = Custom(formula), []
    stepper = CompiledStepper({"main": loss}, torch.optim.SGD([loss.w], 0.0), whole_updates=False)
    prepare(stepper, loss)
    for value in values:
        stepper.step(rows(value))
        found.append(loss.w.grad.item())
    return found, stepper.backward.losses["main"].graphs_made


def test_a_scheduled_python_number_is_not_frozen_and_needs_no_recompile(without_inductor):
    def schedule(stepper, loss):
        stepper.schedule(loss, "beta", float, clock="updates")

    assert gradients(lambda m, x: m.beta * x, [1] * 9, schedule) == (list(range(9)), 1)


def test_a_number_changed_by_hand_is_noticed(without_inductor):
    def count(stepper, loss):
        stepper.after_update.append(lambda: setattr(loss, "beta", loss.beta + 1))

    assert gradients(lambda m, x: m.beta * x, [1] * 12, count)[0] == list(range(1, 13))


def test_a_branch_on_a_tensor_is_not_frozen(without_inductor):
    assert gradients(lambda m, x: x if x > 0 else 10 * x, [1] * 5 + [-1, 2]) == (
        [1] * 5 + [-10, 2],
        1,
    )


def test_a_loss_that_cannot_be_captured_stays_eager_and_says_so(without_inductor, caplog):
    assert gradients(lambda m, x: x * x.item(), range(7)) == ([n * n for n in range(7)], 0)
    assert caplog.text.count("'main' runs without compilation") == 1


def test_a_scheduled_value_that_torch_takes_as_a_plain_number_is_not_frozen(without_inductor):
    def schedule(stepper, loss):
        stepper.schedule(loss, "beta", float, clock="updates")

    found, _ = gradients(lambda m, x: torch.add(x, x, alpha=m.beta), [1] * 9, schedule)
    assert found == list(range(1, 10))


def test_a_loss_that_reads_a_file_is_never_compiled(without_inductor, caplog):
    def count(stepper, loss):
        Path("passes").write_text("0")
        stepper.after_update.append(lambda: Path("passes").write_text(str(stepper.updates)))

    found = gradients(lambda m, x: int(Path("passes").read_text()) * x, [1] * 9, count)[0]
    assert found == list(range(9))
    assert "it calls pathlib" in caplog.text


def test_a_variable_that_a_loss_closes_over_is_followed_at_once(without_inductor):
    factor = [1.0]

    def change_late(stepper, loss):
        stepper.after_update.append(lambda: factor.__setitem__(0, 1.0 + (stepper.updates >= 11)))

    assert gradients(lambda m, x: factor[0] * x, [1] * 14, change_late)[0] == [1] * 11 + [2] * 3
