"""Builds the instructions of the columnar kernel, which computes narrow layers with one row in each SIMD lane."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from bigquant_spark.native import NativeMemory, TensorBuffer, kernel_set
from bigquant_spark.native.gemm_lowering import Activation, build_output_params
from bigquant_spark.native.steps import ActivationParams, Extent, IndirectStep, Pointer

# The fields of ColumnInstruction in ext/kernels/columnar.pxi.
_INSTRUCTION_DTYPE = np.dtype("i4, i4, i4, i4, f4, f4, i4, f4, f4, f4, f4")

# Costs are in the time of one vector FMA of a GEMM. These are for one vector of an instruction.
_DEFAULT_COST = 3
_COSTS = {"activation": 15, "nonpositive_exp": 12, "log": 20, "div": 8, "sqrt": 8}
_DOT_COST_PER_OPERAND = 1.3


class ColumnarStep(IndirectStep):
    kernel = "columnar"
    loads: Pointer
    load_count: int
    instructions: Pointer
    instruction_count: int
    stores: Pointer
    store_count: int
    operands: Pointer
    weights: Pointer
    column_count: int


class ColumnTransfer(NamedTuple):
    """A [rows, len(columns)] buffer of `dtype`, and the column of each of its features."""

    memory: NativeMemory
    dtype: str
    columns: list[int]


class _Instruction(NamedTuple):
    opcode: str
    target: int
    operands: list[int]
    weights: list[float] | None = None
    scale: float = 1.0
    constant: float = 0.0
    activation: Activation | None = None


@functools.lru_cache
def build_activation_params(activation: Activation | None) -> ActivationParams:
    """The function and the clamp that the kernels apply for `activation`, if their target is float32."""
    return build_output_params(TensorBuffer(cast(NativeMemory, None)), activation).activation


class ColumnProgram:
    """A program in static single assignment form.

    A column is a number that names one float32 feature of all rows. The methods take and return arrays of
    columns, which broadcast as in NumPy.
    """

    def __init__(self) -> None:
        self._instructions: list[_Instruction] = []
        self._constants: dict[bytes, int] = {}
        self._column_count = 0

    def create_columns(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns new columns, which a load or an instruction must define."""
        columns = np.arange(np.prod(shape, dtype=int)).reshape(shape) + self._column_count
        self._column_count += columns.size
        return np.asarray(columns)

    def add_constants(self, values: np.ndarray | float) -> np.ndarray:
        """Returns columns in which every row has `values`."""
        floats = np.asarray(values, np.float32)
        for value in floats.flat:
            if value.tobytes() not in self._constants:
                column = self._constants[value.tobytes()] = self.create_columns(()).item()
                self._instructions.append(_Instruction("constant", column, [], constant=float(value)))
        return np.reshape([self._constants[value.tobytes()] for value in floats.flat], floats.shape)

    def apply_opcode(
        self,
        opcode: str,
        *operands: np.ndarray,
        scale: np.ndarray | float = 1.0,
        constant: np.ndarray | float = 0.0,
        activation: Activation | None = None,
    ) -> np.ndarray:
        """Applies `opcode`, a key of the kernel's COLUMN_OPCODES, to each element of `operands`.

        `scale`, `constant` and `activation` are the fields of the kernel's ColumnInstruction.
        """
        elements = np.broadcast(scale, constant, *operands)
        targets = self.create_columns(elements.shape)
        for target, (factor, addend, *columns) in zip(targets.ravel().tolist(), elements, strict=True):
            self._instructions.append(_Instruction(opcode, target, columns, None, factor, addend, activation))
        return targets

    def apply_linear(
        self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, clamp: Activation | None
    ) -> np.ndarray:
        """Returns clamp(x @ weight.T + bias), where `clamp` is an activation without a function."""
        targets = self.create_columns((*x.shape[:-1], len(weight)))
        weight_rows = weight.tolist()
        for index in np.ndindex(x.shape[:-1]):
            operands = x[index].tolist()
            for target, weights, addend in zip(targets[index].tolist(), weight_rows, bias, strict=True):
                self._instructions.append(_Instruction("dot", target, operands, weights, 1.0, addend, clamp))
        return targets

    def estimate_cost(self) -> float:
        """The cost of the instructions for one row."""
        vector_cost = sum(
            _COSTS.get(instruction.opcode, _DEFAULT_COST)
            + _DOT_COST_PER_OPERAND * len(instruction.weights or ())
            for instruction in self._instructions
        )
        return vector_cost / kernel_set().module.VECTOR_LANES

    def build_step(
        self,
        extent: Extent,
        loads: Sequence[ColumnTransfer],
        stores: Sequence[ColumnTransfer],
    ) -> ColumnarStep:
        """Builds the step that runs `loads`, the instructions and `stores` on the rows of `extent`."""
        kernels = kernel_set().module
        instructions, slots = self._assign_slots(loads, stores)
        operands: list[int] = []
        weights: list[float] = []

        def append_operands(columns: list[int], column_weights: list[float] | None = None) -> int:
            first_operand = len(operands)
            operands.extend(slots[column] for column in columns)
            weights.extend(column_weights or [0.0] * len(columns))
            return first_operand

        def encode_instruction(instruction: _Instruction) -> tuple[float, ...]:
            activation = build_activation_params(instruction.activation)
            return (
                kernels.COLUMN_OPCODES[instruction.opcode],
                slots[instruction.target],
                append_operands(instruction.operands, instruction.weights),
                len(instruction.operands),
                instruction.scale,
                instruction.constant,
                activation.function,
                activation.alpha,
                activation.beta,
                activation.clamp_min,
                activation.clamp_max,
            )

        def encode_transfers(transfers: Sequence[ColumnTransfer]) -> np.ndarray:
            records = [
                (
                    memory.get_view().ctypes.data,
                    kernels.COLUMN_DTYPES[dtype],
                    len(columns),
                    append_operands(columns),
                )
                for memory, dtype, columns in transfers
            ]
            return np.array(records, np.int64)

        with np.errstate(over="ignore"):  # a clip's bounds may exceed float32
            encoded_instructions = np.array(list(map(encode_instruction, instructions)), _INSTRUCTION_DTYPE)
        return ColumnarStep(
            extent=extent,
            loads=encode_transfers(loads),
            load_count=len(loads),
            instructions=encoded_instructions,
            instruction_count=len(instructions),
            stores=encode_transfers(stores),
            store_count=len(stores),
            operands=np.array(operands, np.int32),
            weights=np.array(weights, np.float32),
            column_count=max(slots.values()) + 1,
            buffers=[transfer.memory for transfer in (*loads, *stores)],
        )

    def _assign_slots(
        self, loads: Sequence[ColumnTransfer], stores: Sequence[ColumnTransfer]
    ) -> tuple[list[_Instruction], dict[int, int]]:
        """Returns the live instructions, and each column's slot in scratch memory.

        Slots are reused, so that a tile stays in the L1 cache. A target may take the slot of an operand.
        """
        live_columns = {column for store in stores for column in store.columns}
        schedule = []
        for instruction in reversed(self._instructions):
            if instruction.target in live_columns:
                last_uses = set(instruction.operands) - live_columns
                live_columns |= last_uses
                schedule.append((instruction, last_uses))
        schedule.reverse()
        loaded_columns = [column for load in loads for column in load.columns]
        slots = {column: slot for slot, column in enumerate(loaded_columns)}
        slot_count = len(slots)
        free_slots: list[int] = []
        for instruction, last_uses in schedule:
            free_slots += [slots[column] for column in last_uses]
            if not free_slots:
                free_slots.append(slot_count)
                slot_count += 1
            slots[instruction.target] = free_slots.pop()
        return [instruction for instruction, _ in schedule], slots
