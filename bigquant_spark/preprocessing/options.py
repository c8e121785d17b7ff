"""The settings of a preprocessor or postprocessor that `Model.with_options` can replace."""

import dataclasses
from typing import Any, ClassVar, Self


class HasOptions:
    """A frozen dataclass some of whose fields are task options.

    Attributes:
        option_names: The fields that `Model.with_options` accepts as keyword arguments.
    """

    option_names: ClassVar[tuple[str, ...]] = ()

    def with_options(self, **options: Any) -> Self:
        """Returns a copy with `options`, whose names are among `option_names`."""
        return dataclasses.replace(self, **options)  # type: ignore[type-var]
