"""Seeded random ONNX networks with odd shapes: image layers, optionally token layers, then dense layers."""

import math
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_ACTIVATIONS = "Relu LeakyRelu Elu Sigmoid Tanh HardSigmoid HardSwish Gelu Softplus".split()  # noqa: SIM905
_WIDTHS = (2, 3, 5, 8, 15, 16, 17, 31, 33, 48, 65)  # around the kernels' vector and panel sizes


def _compute_output_size(input_size, spans, strides, pads):
    return tuple(
        (input_size[axis] + pads[axis] + pads[axis + 2] - spans[axis]) // strides[axis] + 1 for axis in (0, 1)
    )


class RandomNetwork:
    """Each layer is appended to `_output`, the latest value, whose rows have the shape `_shape`."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._rng = np.random.default_rng(seed)
        self._nodes = []
        self._weights = []
        choice = self._random.choice
        randint = self._random.randint
        self.input_shape = (choice((1, 3, 4, 17)), randint(3, 14), randint(3, 14))
        self._output = "x"
        self._shape = self.input_shape

        image_layers = [
            *[self._add_conv] * 4,
            self._add_pool,
            self._add_batch_norm,
            self._add_skip_connection,
            self._add_pad,
            self._add_slice,
            self._add_resize,
            self._add_conv_transpose,
            self._add_squeeze_and_excitation,
            self._add_lrn,
        ]
        self._add_random_layers(randint(1, 5), image_layers)
        if randint(0, 1):
            self._add_node("Reshape", [0, self._shape[0], -1])
            self._add_node("Transpose", perm=[0, 2, 1], shape=(math.prod(self._shape[1:]), self._shape[0]))
            token_layers = [self._add_dense, self._add_layer_norm, self._add_attention, self._add_recurrent]
            self._add_random_layers(randint(1, 3), token_layers)
            self._add_node(choice(("ReduceMean", "ReduceMax")), [1], keepdims=0, shape=self._shape[1:])
        else:
            if randint(0, 1):
                self._add_node(choice(("GlobalAveragePool", "GlobalMaxPool")), shape=(self._shape[0], 1, 1))
            self._add_node("Flatten", shape=(math.prod(self._shape),))
        self._add_random_layers(randint(0, 2), [self._add_dense])
        self._add_linear(choice(_WIDTHS[2:]))
        if randint(0, 3) == 0:
            self._add_node(choice(("Softmax", "LogSoftmax")))

    def build_model(self):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *self.input_shape])
        y = helper.make_tensor_value_info(self._output, TensorProto.FLOAT, ["rows", *self._shape])
        graph = helper.make_graph(self._nodes, "random", [x], [y], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def make_rows(self, row_count):
        return self._rng.standard_normal((row_count, *self.input_shape), np.float32)

    def _add_random_layers(self, layer_count, candidates):
        for _ in range(layer_count):
            self._random.choice(candidates)()

    def _add_node(self, op, *operands, shape=None, **attrs):
        """Applies `op` to the latest value and to `operands`, which are value names or constants."""
        inputs = [self._output]
        inputs += [operand if isinstance(operand, str) else self._add_weight(operand) for operand in operands]
        self._output = f"v{len(self._nodes)}"
        self._shape = shape or self._shape
        self._nodes.append(helper.make_node(op, inputs, [self._output], **attrs))
        return self._output

    def _add_weight(self, values):
        array = np.asarray(values)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        name = f"w{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(array, name))
        return name

    def _sample_weights(self, *shape, fan_in=1):
        return self._rng.standard_normal(shape) / math.sqrt(fan_in)

    def _sample_pair(self, low, high):
        return [self._random.randint(low, high) for _ in range(2)]

    def _add_optional_activation(self):
        if self._random.random() < 0.7:
            self._add_node(self._random.choice(_ACTIVATIONS))

    def _add_conv(self):
        channels, *size = self._shape
        choice = self._random.choice
        divisors = [divisor for divisor in range(1, channels + 1) if channels % divisor == 0]
        group_count = choice([1, 1, channels, choice(divisors)])
        output_channels = group_count * choice(_WIDTHS if group_count == 1 else (1, 1, 2, 3))
        kernel = self._sample_pair(1, 4)
        strides = self._sample_pair(1, 3)
        dilations = self._sample_pair(1, 2)
        pads = self._sample_pair(0, 2) + self._sample_pair(0, 2)
        if self._random.random() < 0.4:  # the geometry that Winograd applies to
            kernel = [3, 3]
            strides = dilations = [1, 1]
            pads = [1] * 4
        spans = [(side - 1) * dilation + 1 for side, dilation in zip(kernel, dilations, strict=True)]
        pads[2:] = [max(pads[axis + 2], spans[axis] - size[axis] - pads[axis]) for axis in (0, 1)]
        group_channels = channels // group_count
        self._add_node(
            "Conv",
            self._sample_weights(
                output_channels, group_channels, *kernel, fan_in=group_channels * math.prod(kernel)
            ),
            self._sample_weights(output_channels, fan_in=9),
            shape=(output_channels, *_compute_output_size(size, spans, strides, pads)),
            strides=strides,
            dilations=dilations,
            pads=pads,
            group=group_count,
        )
        self._add_optional_activation()

    def _add_same_size_conv(self, kernel_side):
        channels = self._shape[0]
        weight = self._sample_weights(
            channels, channels, kernel_side, kernel_side, fan_in=channels * kernel_side**2
        )
        self._add_node("Conv", weight, pads=[kernel_side // 2] * 4)

    def _add_conv_transpose(self):
        channels, *size = self._shape
        kernel = self._sample_pair(2, 3)
        strides = self._sample_pair(1, 2)
        output_size = [(size[axis] - 1) * strides[axis] + kernel[axis] for axis in (0, 1)]
        weight = self._sample_weights(channels, 5, *kernel, fan_in=channels)
        self._add_node("ConvTranspose", weight, strides=strides, shape=(5, *output_size))

    def _add_pool(self):
        channels, *size = self._shape
        kernel = list(map(min, self._sample_pair(1, 3), size, strict=True))
        strides = self._sample_pair(1, 2)
        pads = [self._random.randrange(side) for side in kernel * 2]
        shape = (channels, *_compute_output_size(size, kernel, strides, pads))
        op, attrs = self._random.choice(
            [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
        )
        self._add_node(op, kernel_shape=kernel, strides=strides, pads=pads, shape=shape, **attrs)

    def _add_batch_norm(self):
        scale, bias, mean = self._sample_weights(3, self._shape[0])
        variance = self._rng.uniform(0.5, 2, self._shape[0])
        self._add_node("BatchNormalization", scale, bias / 3, mean / 3, variance)

    def _add_skip_connection(self):
        shortcut = self._output
        self._add_same_size_conv(self._random.choice((1, 3)))
        if self._random.random() < 0.4:
            self._add_node("Concat", shortcut, axis=1, shape=(2 * self._shape[0], *self._shape[1:]))
        else:
            self._add_node(self._random.choice(("Add", "Add", "Sub", "Max")), shortcut)
        self._add_optional_activation()

    def _add_squeeze_and_excitation(self):
        feature_map = self._output
        shape = self._shape
        self._add_node("GlobalAveragePool", shape=(shape[0], 1, 1))
        self._add_same_size_conv(1)
        self._add_node("Sigmoid")
        self._add_node("Mul", feature_map, shape=shape)

    def _add_pad(self):
        channels, height, width = self._shape
        top, left = self._sample_pair(0, 2)
        bottom, right = self._sample_pair(0, 2)
        shape = (channels, height + top + bottom, width + left + right)
        self._add_node(
            "Pad", [0, 0, top, left, 0, 0, bottom, right], self._random.choice((0.0, 0.5)), shape=shape
        )

    def _add_slice(self):
        axis = self._random.randrange(3)
        step = self._random.choice((2, -1, -2))
        shape = list(self._shape)
        shape[axis] = len(range(shape[axis])[::step])
        start, stop = (0, 2**31) if step > 0 else (-1, -(2**31))
        self._add_node("Slice", [start], [stop], [axis + 1], [step], shape=tuple(shape))

    def _add_resize(self):
        channels, height, width = self._shape
        mode = self._random.choice(("nearest", "linear"))
        self._add_node("Resize", "", [1.0, 1, 2, 1], mode=mode, shape=(channels, 2 * height, width))

    def _add_lrn(self):
        self._add_node("LRN", size=3, alpha=0.1)

    def _add_linear(self, width):
        depth = self._shape[-1]
        self._add_node(
            "MatMul", self._sample_weights(depth, width, fan_in=depth), shape=(*self._shape[:-1], width)
        )
        self._add_node("Add", self._sample_weights(width, fan_in=9))

    def _add_dense(self):
        self._add_linear(self._random.choice(_WIDTHS))
        self._add_optional_activation()

    def _add_layer_norm(self):
        self._add_linear(self._random.choice(_WIDTHS[3:]))
        self._add_node("LayerNormalization", *self._sample_weights(2, self._shape[-1]))

    def _add_attention(self):
        source = self._output
        token_count, width = self._shape
        head_count = self._random.randint(1, 3)
        head_size = self._random.choice(_WIDTHS[:7])

        def add_projection(permutation):
            self._output = source
            self._shape = (token_count, width)
            self._add_linear(head_count * head_size)
            self._add_node("Reshape", [0, token_count, head_count, head_size])
            return self._add_node("Transpose", perm=permutation)

        values = add_projection([0, 2, 1, 3])
        transposed_keys = add_projection([0, 2, 3, 1])
        add_projection([0, 2, 1, 3])  # the queries
        self._add_node("MatMul", transposed_keys)
        self._add_node("Mul", head_size**-0.5)
        self._add_node("Softmax")
        self._add_node("MatMul", values)
        self._add_node("Transpose", perm=[0, 2, 1, 3])
        self._add_node("Reshape", [0, token_count, -1])

    def _add_recurrent(self):
        step_count, width = self._shape
        hidden_size = self._random.choice(_WIDTHS[:8])
        op, gate_count = self._random.choice((("RNN", 1), ("GRU", 3), ("LSTM", 4)))
        attrs = {"linear_before_reset": self._random.randint(0, 1)} if op == "GRU" else {}
        weights = [
            self._sample_weights(1, gate_count * hidden_size, depth, fan_in=2 * depth)
            for depth in (width, hidden_size)
        ]
        self._add_node("Transpose", perm=[1, 0, 2])
        direction = self._random.choice(("forward", "reverse"))
        self._add_node(op, *weights, hidden_size=hidden_size, direction=direction, **attrs)
        self._add_node("Squeeze", [1])
        self._add_node("Transpose", perm=[1, 0, 2], shape=(step_count, hidden_size))
