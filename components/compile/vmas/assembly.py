"""From traced instructions to a program: unused ones are dropped, and values get registers."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from truestep.components.compile.symbols import (
    WORLD_BITS,
    WORLD_MASK,
    Builder,
    Instruction,
    Symbols,
    constant_value,
)
from truestep.components.compile.vmas.kernel import OPERATIONS, Program

# How many of an instruction's operands are values. The others are plain numbers.
_VALUE_OPERANDS = {"load": 0, "pick": 1}


def assemble(
    builder: Builder, stored: Mapping[int, Symbols], types: Sequence[torch.dtype]
) -> Program:
    """A program that checks the builder's guards, then fills the tensors numbered in `stored`."""
    stores = [x for tensor, symbols in stored.items() for x in _stores(builder, tensor, symbols)]
    if builder.pending_guards:
        used = _last_uses(builder, [*builder.guards, *(store[1] for store in stores)])
        for symbols, conditions, place in builder.pending_guards:
            if not used.keys().isdisjoint(np.ravel(symbols >> WORLD_BITS).tolist()):
                builder.guard(conditions, place)
    guards = [("guard", value, number, 0, 0) for number, value in enumerate(builder.guards)]
    ending: list[Instruction] = [*guards, *stores]
    instructions, last_use = builder.instructions, _last_uses(builder, [x[1] for x in ending])

    register_of = {value: n for n, value in enumerate(value for value in last_use if value < 0)}
    constants = {register: constant_value(value) for value, register in register_of.items()}
    count = len(register_of)
    free: list[int] = []
    code = []
    for position in sorted(value for value in last_use if value >= 0):
        name, *operands = instructions[position]
        for index, value in enumerate(operands[: _VALUE_OPERANDS.get(name, 3)]):
            operands[index] = register_of[value]
            if value >= 0 and last_use[value] == position:
                # Reusing registers keeps them in the processor's cache.
                free.append(register_of[value])
                last_use[value] = -1
        if not free:
            free.append(count)
            count += 1
        register_of[position] = free.pop()
        code.append((OPERATIONS[name], register_of[position], *operands, 0, 0)[:5])
    code += [(OPERATIONS[name], register_of[value], *rest) for name, value, *rest in ending]
    return Program(code, constants, count, builder.worlds, types)


def _last_uses(builder: Builder, results: Sequence[int]) -> dict[int, int]:
    """For each value that the results need, the last instruction that reads it."""
    instructions = builder.instructions
    last_use = dict.fromkeys(results, len(instructions))
    # Going backwards, a value is first met where it is last used.
    for position in reversed(range(len(instructions))):
        if position in last_use:
            instruction = instructions[position]
            for value in instruction[1 : 1 + _VALUE_OPERANDS.get(instruction[0], 3)]:
                last_use.setdefault(value, position)
    return last_use


def _stores(builder: Builder, tensor: int, symbols: Symbols) -> list[Instruction]:
    """A store for each column that is one value in all worlds, and for each element elsewhere."""
    flat = symbols.reshape(-1)
    values, worlds = flat >> WORLD_BITS, flat & WORLD_MASK
    singles = np.arange(flat.size)
    stores: list[Instruction] = []
    if flat.size % builder.worlds == 0:
        shape = (builder.worlds, flat.size // builder.worlds)
        own = (worlds.reshape(shape) == np.arange(1, shape[0] + 1)[:, None]) | (
            worlds.reshape(shape) == 0
        )
        regular = (own & (values.reshape(shape) == values[: shape[1]])).all(0)
        for column in np.flatnonzero(regular).tolist():
            stores.append(("store", int(values[column]), tensor, column, shape[1]))
        singles = singles.reshape(shape)[:, ~regular].reshape(-1)
    for element in singles.tolist():
        world = max(int(worlds[element]) - 1, 0)
        stores.append(("store_one", int(values[element]), tensor, element, world))
    return stores
