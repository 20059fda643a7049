"""Putting instructions into stages, and giving their values registers.

What needs all rows, such as a sum over them, is ready only in a later stage than they are.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from truestep.components.compile.symbols import constant_value
from truestep.components.compile.tiles.instructions import Instructions, Unsupported

# Beyond this many, a tile no longer fits the processor's cache.
_MOST_REGISTERS = 40_000
_FILLING = ("store", "sum_rows", "min_rows", "max_rows")


class Schedule:
    """
    Args:
        results: The buffers that must be filled.
        changed: Those of them that are arguments. They are written last, when all has been read.
        codes: The kernel's number for each operation.

    Attributes:
        code, stages: As kernel.cpp describes them.
        numbers: The first buffer's content: constants, and room for the single numbers.
    """

    def __init__(
        self,
        do: Instructions,
        results: Collection[int],
        changed: Collection[int],
        codes: Mapping[str, int],
    ) -> None:
        self._do, self._changed, self._codes = do, changed, codes
        self.code: list[tuple[int, ...]] = []
        self.stages: list[tuple[int, int, int]] = []
        self.numbers, self.registers = [0.0], 1
        self._slots: dict[int, int] = {}
        self._spilled: dict[int, int] = {}

        needed = self._needed([x for buffer in results for x in do.writers[buffer]])
        self._levels = self._assign_levels(needed)
        stages: dict[tuple[int, int], list[int]] = defaultdict(list)
        for position in needed:
            is_last = self._changes_an_argument(position) and not do.rows[position]
            stages[self._levels[position] + is_last, do.rows[position]].append(position)
            for value in do.all[position][1]:
                self._keep_for_later(value, position)
        self._refuse_races(stages)
        for (_, rows), members in sorted(stages.items()):
            first = len(self.code)
            (self._add_rows if rows else self._add_singles)(members)
            self.stages.append((rows, first, len(self.code)))

    def _buffer_read(self, position: int) -> int | None:
        name, _, details = self._do.all[position]
        if name in ("load", "gather", "product"):
            return int(details[name == "product"])
        return None

    def _awaited(self, position: int) -> list[int]:
        """The instructions that fill the buffer which this one reads."""
        buffer = self._buffer_read(position)
        return [] if buffer is None or buffer in self._changed else self._do.writers[buffer]

    def _changes_an_argument(self, position: int) -> bool:
        name, _, details = self._do.all[position]
        return name == "store" and details[0] in self._changed

    def _needed(self, roots: list[int]) -> list[int]:
        found, pending, buffers = set(roots), list(roots), set()
        while pending:
            position = pending.pop()
            sources = [value for value in self._do.all[position][1] if value >= 0]
            if (buffer := self._buffer_read(position)) not in buffers:
                buffers.add(buffer)
                sources += self._awaited(position)
            pending += [value for value in sources if value not in found]
            found.update(sources)
        return sorted(found)

    def _earliest(self, needed: list[int], for_products: int) -> dict[int, int]:
        levels: dict[int, int] = {}
        ready: dict[int | None, int] = {}
        for position in needed:
            name, operands, _ = self._do.all[position]
            if (buffer := self._buffer_read(position)) not in ready:
                ready[buffer] = 1 + max([levels[x] for x in self._awaited(position)], default=-1)
            level = max([ready[buffer], *(levels[value] for value in operands if value >= 0)])
            levels[position] = max(level, for_products) if name == "product" else level
        return levels

    def _assign_levels(self, needed: list[int]) -> dict[int, int]:
        """What fills a buffer runs as early as it can, and all else when it is first used."""
        instructions = self._do.all
        outer = [x for x in needed if instructions[x][0] == "outer_product"]
        # The forward pass waits for the backward one, or its activations would have to be stored.
        levels = self._earliest(needed, 0)
        levels = self._earliest(needed, min([levels[x] for x in outer], default=0))
        together: dict[int, int] = defaultdict(int)
        for position in outer:  # The parts of one sum. Later readers have waited for them all.
            buffer = instructions[position][2][0]
            together[buffer] = max(together[buffer], levels[position])
        levels |= {x: together[instructions[x][2][0]] for x in outer}

        last = max(levels.values(), default=0) + 1
        first_use: dict[int, int] = {}
        for position in reversed(needed):
            name, operands, _ = instructions[position]
            if self._changes_an_argument(position):
                levels[position] = last
            elif position in first_use and name != "column":
                levels[position] = first_use[position]
            level = first_use[position] if name == "column" else levels[position]
            for value in operands:
                first_use[value] = min(first_use.get(value, level), level)
        return levels | {
            x: levels[instructions[x][1][0]] for x in needed if instructions[x][0] == "column"
        }

    def _keep_for_later(self, value: int, user: int) -> None:
        do = self._do
        if value < 0 or not do.rows[value] or self._levels[value] == self._levels[user]:
            return
        if value not in self._spilled and do.all[value][0] not in ("load", "gather"):
            self._spilled[value] = do.add_buffer(torch.zeros(do.rows[value]))

    def _refuse_races(self, stages: Mapping[tuple[int, int], list[int]]) -> None:
        """A tile may read of a changed argument only what it will write itself."""
        do = self._do
        stores = [x for buffer in self._changed for x in do.writers[buffer] if do.rows[x]]
        written = {(do.all[x][2], do.rows[x]) for x in stores}
        buffers = {details[0] for details, _ in written}
        for (level, rows), members in stages.items():
            if not (rows and stores and level == self._levels[stores[0]]):
                continue
            for value in {x for member in members for x in (member, *do.all[member][1]) if x >= 0}:
                is_own = do.all[value][0] == "load" and (do.all[value][2], rows) in written
                if self._buffer_read(value) in buffers and not is_own:
                    raise Unsupported("it changes a tensor by other elements of itself")

    def _slot(self, value: int) -> int:
        if value not in self._slots:
            self._slots[value] = len(self.numbers)
            is_number = value >= 0 and self._do.all[value][0] == "number"
            initial = self._do.all[value][2] if is_number else 0.0
            self.numbers.append(constant_value(value) if value < 0 else initial)
        return self._slots[value]

    def _emit(self, name: str, *numbers: int) -> None:
        self.code.append((self._codes[name], *numbers, 0, 0, 0)[:5])

    def _add_singles(self, members: list[int]) -> None:
        for position in members:
            name, operands, details = self._do.all[position]
            if name == "store":
                self._emit(name, self._slot(operands[0]), *details)
            elif name != "number":
                self._emit(name, self._slot(position), *(details or map(self._slot, operands)))

    def _add_rows(self, members: list[int]) -> None:
        instructions = self._do.all
        # Loads are made where they are first needed, and arguments are changed when all is read.
        members = [x for x in members if instructions[x][0] not in ("load", "gather")]
        members.sort(key=self._changes_an_argument)
        last_use = {value: position for position in members for value in instructions[position][1]}
        columns: dict[int, dict[int, int]] = defaultdict(dict)
        for position in members:
            if instructions[position][0] == "column":
                columns[instructions[position][1][0]][instructions[position][2]] = position
        registers = _Registers()
        for position in members:
            name, operands, _ = instructions[position]
            if name == "column":
                continue
            if self._changes_an_argument(position):  # So that no later store loads what this wrote.
                later = members[members.index(position) :]
                for value in [instructions[x][1][0] for x in later]:
                    self._fetch(value, registers)
            inputs = [self._fetch(value, registers) for value in operands]
            ended = [value for value in dict.fromkeys(operands) if last_use[value] == position]
            made = self._add_one(position, inputs, ended, columns[position], registers)
            for value in made:
                if value in self._spilled:
                    self._emit("store", registers.of[value], self._spilled[value], 0, 1)
            registers.release([value for value in made if value not in last_use])
        self.registers = max(self.registers, registers.count)
        if self.registers > _MOST_REGISTERS:
            raise Unsupported("a row takes too much memory")

    def _add_one(
        self,
        position: int,
        inputs: list[int],
        ended: list[int],
        columns: Mapping[int, int],
        registers: "_Registers",
    ) -> list[Any]:
        """Gives the values that it makes."""
        name, _, details = self._do.all[position]
        if name == "product":
            made = [columns.get(column, (position, column)) for column in range(details[0])]
            about = [len(inputs), *details, *inputs, *map(registers.take, made)]
            self._emit(name, 0, self._do.add_to_table(about))
            registers.release(ended)
            return made
        registers.release(ended)
        if name == "outer_product":
            buffer, length, stride, part = details
            about = [length, len(inputs) - length, buffer, stride, part, *inputs]
            self._emit(name, 0, self._do.add_to_table(about))
        elif name in _FILLING:
            self._emit(name, inputs[0], *details)
        else:
            self._emit(name, registers.take(position), *inputs)
            return [position]
        return []

    def _fetch(self, value: int, registers: "_Registers") -> int:
        if value not in registers.of:
            name, _, details = ("", (), ()) if value < 0 else self._do.all[value]
            if name in ("load", "gather"):
                self._emit(name, registers.take(value), *details)
            elif value in self._spilled:
                self._emit("load", registers.take(value), self._spilled[value], 0, 1)
            else:
                self._emit("load", registers.take(value), 0, self._slot(value), 0)
        return registers.of[value]


class _Registers:
    """The latest to be released is taken first, since it is still in the processor's cache."""

    def __init__(self) -> None:
        self.of: dict[Any, int] = {}
        self.count = 0
        self._free: list[int] = []

    def take(self, value: Any) -> int:
        if not self._free:
            self._free.append(self.count)
            self.count += 1
        self.of[value] = self._free.pop()
        return self.of[value]

    def release(self, values: list[Any]) -> None:
        self._free += [self.of.pop(value) for value in reversed(values)]
