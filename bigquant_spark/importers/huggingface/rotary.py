"""Rotary position embeddings, as transformers' `rope_parameters` specify them."""

from dataclasses import dataclass, field

import numpy as np

from bigquant_spark.importers.common.pretrained.config import Config

# Whether each supported `rope_type` divides the frequencies by `factor`. Dynamic scaling changes them only past
# `max_position_embeddings`, and no row is longer.
_IS_SCALED_BY_TYPE = {"default": False, "dynamic": False, "linear": True}
_KNOWN_KEYS = {"factor", "partial_rotary_factor", "rope_theta", "rope_type", "type"}


@dataclass(frozen=True)
class Rotary:
    """Rotates all the channels of each query head and key head.

    Attributes:
        head_size: The channels of a head.
        theta: The base of the wavelengths.
        factor: The divisor of the frequencies.
    """

    head_size: int
    theta: float
    factor: float = 1
    _tables: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_parameters(cls, parameters: Config, head_size: int, default_theta: float) -> Rotary:
        """Reads a `rope_parameters` or `rope_scaling` object, which may be empty."""
        parameters.reject_other_keys(_KNOWN_KEYS)
        parameters.require_values(partial_rotary_factor=1)
        type_key = "rope_type" if "rope_type" in parameters else "type"
        is_scaled = parameters.get_choice(type_key, _IS_SCALED_BY_TYPE, "default")
        return cls(
            head_size, parameters.get("rope_theta", default_theta), parameters["factor"] if is_scaled else 1
        )

    def get_table(self, position_count: int) -> np.ndarray:
        """Returns the `rotary` weight of the attention operator. All layers get the same array."""
        if position_count not in self._tables:
            # The angles are rounded to float32 at each step, as in transformers.
            exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
            wavelengths = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
            positions = np.arange(position_count, dtype=np.float32)
            angles = np.outer(positions, 1 / wavelengths / self.factor).astype(np.float64)
            self._tables[position_count] = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
        return self._tables[position_count]


def get_layer_parameters(config: Config, layer_type: str, is_scaled: bool) -> Config:
    """Returns the `rope_parameters` of one layer type. With `is_scaled`, `rope_scaling` overrides them."""
    rope_parameters = config.get_section("rope_parameters")
    rope_parameters.reject_other_keys(("full_attention", "sliding_attention"))
    parameters = rope_parameters.get_section(layer_type)
    if is_scaled and (scaling := config.get_section("rope_scaling")):
        return Config(scaling.origin, parameters | scaling)
    return parameters
