"""Each rule of the simulator's tracer against torch itself, on other numbers than it traced."""

import pytest
import torch
from torch.nn import functional

from truestep.components import VmasWorlds

import hazards

WORLDS = 5
ROWS = torch.arange(WORLDS)


def whole(x):
    return (x * 3).long()


def place(x, size=4):
    return whole(x).abs() % size


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def odd_numbers(x):
    return torch.where(x > 1, torch.inf, torch.where(x < -1, torch.nan, x))


def masked_updates(x, y):
    x, rows = x.clone(), y[:, 0] > 0
    x[rows] += 2 * y[rows].abs()
    x[~rows, :2] = y[~rows][:, 2:] - 1
    x[x < 0] /= 2
    x[rows][:, 0] = 7  # This changes a copy.
    x[y[:, 1] > 0] = torch.tensor([1.0, 2, 3, 4])
    return [x]


def changes_through_views(x, y):
    x = x.clone()
    column = x[:, 1]
    x.T[1].mul_(y[:, 0]).clamp_(min=-0.5)
    x[2] = y[3]
    return [x, column, x.clone().zero_(), x.clone().fill_(2), x.masked_fill(y > 0, 3)]


def triangular(x, y):
    a = x.view(-1, 2, 2).abs() + 1
    return [
        torch.linalg.solve_triangular(a, y.view(-1, 2, 2), upper=upper, left=left)
        for upper in (False, True)
        for left in (False, True)
    ]


CASES = {
    "arithmetic": lambda x, y: [x + y, x.sub(y, alpha=2), 1 - x, x / y, 2 / y, -x, x.abs(), x * y],
    "division": lambda x, y: [x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc")],
    "integers": lambda x, y: [whole(x) // 2, whole(x) % -3, whole(x) * whole(y), whole(x) / 2],
    "powers": lambda x, y: [x**2, x.abs() ** 0.5, x**3, 2**x, x.abs().rsqrt(), x.hypot(y)],
    "exponentials": lambda x, y: [x.exp(), x.log(), x.log1p(), x.logaddexp(y), x.sigmoid()],
    "curves": lambda x, y: [x.tanh(), x.erf(), x.relu(), x.softmax(-1), x.sqrt()],
    "angles": lambda x, y: [x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan(), x.atan2(y)],
    "degrees": lambda x, y: [x.deg2rad(), x.rad2deg()],
    "rounding": lambda x, y: [x.floor(), x.ceil(), x.trunc(), (whole(x) / 2).round(), x.sign()],
    "limits": lambda x, y: [x.clamp(-1, 0.5), x.clamp(max=y), x.clamp_min(0), x.max(y), x.min(y)],
    "comparisons": lambda x, y: [x < y, x <= 0, x > y, x >= 0, whole(x) == 0, whole(x) != 0],
    "logic": lambda x, y: [(x > 0) & ~(y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0)],
    "truth": lambda x, y: [(x > 0) + (y > 0), whole(x).bool(), whole(x).logical_and(whole(y))],
    "odd numbers": lambda x, y: [
        *(odd_numbers(x).nan_to_num(), odd_numbers(x).isfinite(), odd_numbers(x).isinf()),
        *(odd_numbers(x).minimum(y), *odd_numbers(x).max(-1), odd_numbers(x).sort()[0]),
    ],
    "reductions": lambda x, y: [x.sum(-1), x.mean(1, True), x.amax(1), x.amin(1), x.cumsum(1)],
    "counts": lambda x, y: [(x > 0).any(1), (x > -1).all(1), whole(x).count_nonzero(1)],
    "norms": lambda x, y: [x.norm(p, 1) for p in (0, 1, 2, 3, torch.inf, -torch.inf)],
    "across worlds": lambda x, y: [
        *(x - x.mean(0), x * x.max(), x + x.min(), x.flip(0) + y, x[0] * y, x.roll(1, 0) * y),
        *(x * x.norm(), x.argmax(0) + y, x + ROWS[:, None]),
    ],
    "positions": lambda x, y: [*whole(x).min(1), *x.max(1), x.argmin(1), x.argmax(1, True)],
    "sorting": lambda x, y: [*x.sort(1), *x.sort(1, True), *x.topk(2), *x.topk(1, largest=False)],
    "products": lambda x, y: [
        *(x @ y[:4], x @ y[0], x * (x[0] @ y[0]), torch.einsum("bi,bi->b", x, y)),
        *(functional.linear(x, y[:3], y[0, :3]), torch.cdist(x.view(-1, 2, 2), y.view(-1, 2, 2))),
    ],
    "triangular": triangular,
    "rearranging": lambda x, y: [
        *(torch.cat([x, whole(y)], 1), torch.stack([x, y], 2), x.repeat(1, 2), x[:, [2, 0]]),
        *(assigned(x, (ROWS, ROWS % 4), y[:, 0]), x.scatter(1, ROWS[:, None] % 4, 2.5)),
    ],
    "computed positions": lambda x, y: [
        *(x.gather(1, place(y)), x[ROWS, place(y)[:, 0] - 2], x[0][place(y)], x[:, ROWS[1:3]]),
        *(x.scatter(1, place(y)[:, :1], y), x.scatter(1, place(y)[:, :2], 1)),
        assigned(x.view(-1, 2, 2), (ROWS, place(y, 2)[:, 0], place(y, 2)[:, 1]), y[:, 0]),
    ],
    "masks": masked_updates,
    "views": changes_through_views,
}


QUICK = ("arithmetic", "across worlds", "computed positions", "masks", "views")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_the_program_computes_what_torch_does(case):
    function = CASES[case]

    class Probe(hazards.Pair):
        def prepare(self, world):
            self.x, self.y = torch.zeros(2, WORLDS, 4)

        def post_step(self):
            self.results = function(self.x, self.y)

    envs = VmasWorlds(Probe, WORLDS, compile=True)
    envs.restart()
    for _ in range(4):
        x, y = envs.scenario.x, envs.scenario.y = torch.randn(WORLDS, 4), torch.randn(WORLDS, 4)
        envs.advance(envs.full_action_spec.rand())
        torch.testing.assert_close(envs.scenario.results, function(x, y), equal_nan=True)
    assert envs.compiled_step.compiled_steps == 3
    assert len(envs.compiled_step.state_dict()["paths"]) == 1


def test_whole_numbers_too_large_for_the_program_are_left_to_torch():
    class Large(hazards.Pair):
        def prepare(self, world):
            self.count = torch.full((world.batch_dim,), 2**24 - 4)

        def post_step(self):
            self.count += 1

    envs = VmasWorlds(Large, 2, compile=True)
    envs.restart()
    for _ in range(7):
        envs.advance(envs.full_action_spec.rand())
    assert envs.scenario.count.tolist() == [2**24 + 3] * 2
    assert envs.compiled_step.compiled_steps == 2
