"""The printable description of a plan, for tests and for `profile`."""

from typing import NamedTuple

from bigquant_spark.native import Precision


class StepDescription(NamedTuple):
    """One step of a plan.

    Attributes:
        kernel: The kernel's name in ext/, or for example "numpy" for a step that runs in Python.
        nodes: The names of the nodes that the step serves. A fused step has several. A node may have several
            steps, such as input quantization and a GEMM, or none, as a reshape does.
        precision: The precision of the step's GEMM, if it has one.
        paths: The code paths that the step has taken, such as "winograd" or "fused_min_max". Kernels choose most of
            them at run time, so those appear only after a run.
        is_native: Whether the step is a native kernel.
    """

    kernel: str
    nodes: tuple[str, ...]
    precision: Precision | None
    paths: frozenset[str]
    is_native: bool


class StepTiming(NamedTuple):
    step: StepDescription
    seconds: float


class PlanDescription(NamedTuple):
    """The steps of a plan in execution order, and the values that it stores as u8. `str` formats it as a table."""

    steps: tuple[StepDescription, ...]
    quantized_values: frozenset[str]

    @property
    def kernels(self) -> list[str]:
        return [step.kernel for step in self.steps]

    @property
    def paths(self) -> frozenset[str]:
        return frozenset(path for step in self.steps for path in step.paths)

    @property
    def numpy_nodes(self) -> frozenset[str]:
        """The names of the nodes that have no kernel."""
        return frozenset(name for step in self.steps if step.kernel == "numpy" for name in step.nodes)

    def __str__(self) -> str:
        rows = [("kernel", "precision", "nodes", "paths")]
        rows += [
            (step.kernel, step.precision or "", ", ".join(step.nodes), ", ".join(sorted(step.paths)))
            for step in self.steps
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
