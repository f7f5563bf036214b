"""Just enough of an eBPF assembler for program.py. RFC 9669 gives the encodings."""

import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Register:
    number: int


@dataclass(eq=False)
class Label:
    position: int | None = None


R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, STACK = map(Register, range(11))

_LOAD_WIDE, _LOAD, _STORE_NUMBER, _STORE, _ATOMIC_ADD = 0x18, 0x61, 0x62, 0x63, 0xDB
_COMPUTE, _JUMP, _JUMP_32, _CALL, _EXIT, _TO_BIG_ENDIAN = 0x07, 0x05, 0x06, 0x85, 0x95, 0xDC
_FROM_REGISTER = 0x08
_MAP, _MAP_VALUE = 1, 2
_WIDTHS = {1: 0x10, 2: 0x08, 4: 0x00, 8: 0x18}
_OPERATORS = {"+=": 0x00, "-=": 0x10, "&=": 0x50, "<<=": 0x60, ">>=": 0x70, "=": 0xB0}
_TESTS = {"==": 0x10, ">": 0x20, "&": 0x40, "!=": 0x50, "<": 0xA0}  # unsigned


class Assembler:
    def __init__(self) -> None:
        self._code: list[tuple[int, int, int | Label, int]] = []

    def __len__(self) -> int:
        return len(self._code)

    def do(self, target: Register, operator: str, value: Register | int) -> None:
        self._with_operand(_COMPUTE | _OPERATORS[operator], target, value, 0)

    def load(self, target: Register, width: int, base: Register, offset: int = 0) -> None:
        self._emit(_LOAD | _WIDTHS[width], target, base, offset)

    def load_be16(self, target: Register, base: Register, offset: int) -> None:
        self.load(target, 2, base, offset)
        self._emit(_TO_BIG_ENDIAN, target, number=16)

    def store(self, width: int, base: Register, offset: int, value: Register | int) -> None:
        if isinstance(value, Register):
            self._emit(_STORE | _WIDTHS[width], base, value, offset)
        else:
            self._emit(_STORE_NUMBER | _WIDTHS[width], base, offset=offset, number=value)

    def add_atomically(self, base: Register, offset: int, value: Register) -> None:
        self._emit(_ATOMIC_ADD, base, value, offset)

    def refer_to_map(self, target: Register, descriptor: int) -> None:
        self._emit(_LOAD_WIDE, target, Register(_MAP), number=descriptor)
        self._emit(0)

    def point_into_map(self, target: Register, descriptor: int, offset: int) -> None:
        """Into the value of an array that has just one."""
        self._emit(_LOAD_WIDE, target, Register(_MAP_VALUE), number=descriptor)
        self._emit(0, number=offset)

    def jump(self, to: Label) -> None:
        self._emit(_JUMP, offset=to)

    def jump_if(self, left: Register, test: str, right: Register | int, to: Label) -> None:
        """Two registers are compared whole, and a number with a register's low 32 bits."""
        self._with_operand((_JUMP if isinstance(right, Register) else _JUMP_32) | _TESTS[test], left, right, to)

    def jump_if_null(self, pointer: Register, to: Label) -> None:
        self._with_operand(_JUMP | _TESTS["=="], pointer, 0, to)

    def call(self, helper: int) -> None:
        """It takes R1 to R5, which it spoils, and answers in R0."""
        self._emit(_CALL, number=helper)

    def finish(self, result: int) -> None:
        self.do(R0, "=", result)
        self._emit(_EXIT)

    def place(self, label: Label) -> None:
        label.position = len(self._code)

    def assemble(self) -> bytes:
        code = bytearray()
        for position, (opcode, registers, offset, number) in enumerate(self._code):
            if isinstance(offset, Label):
                assert offset.position is not None, "a label was never placed"
                offset = offset.position - position - 1
            code += struct.pack("<BBhI", opcode, registers, offset, number % 2**32)
        return bytes(code)

    def _with_operand(self, opcode: int, target: Register, operand: Register | int, offset: int | Label) -> None:
        if isinstance(operand, Register):
            self._emit(opcode | _FROM_REGISTER, target, operand, offset)
        else:
            self._emit(opcode, target, offset=offset, number=operand)

    def _emit(
        self, opcode: int, target: Register = R0, source: Register = R0, offset: int | Label = 0, number: int = 0
    ) -> None:
        self._code.append((opcode, source.number << 4 | target.number, offset, number))
