"""Recurrent layers, with cell graphs as BigDL's constructors build them."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY, BigDLWriter, compute_relative_error, encode_field

import bigquant_spark as bq
from bigquant_spark.importers.bigdl import schema

HIDDEN_SIZE = 4
GATE_COUNTS = {"RnnCell": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "ReLU": lambda x: np.maximum(x, 0),
    "HardSigmoid": lambda x: (0.2 * x + 0.5).clip(0, 1),
}


@dataclass
class RandomCell:
    """A Recurrent layer with random weights, as a saved module and as a NumPy reference."""

    writer: BigDLWriter
    class_name: str
    input_size: int = 3
    activation: str = "Tanh"
    inner_activation: str = "Sigmoid"
    has_dropout: bool = False
    is_int8: bool = False
    mask_zero: bool = False

    def __post_init__(self):
        gates_size = GATE_COUNTS[self.class_name] * HIDDEN_SIZE
        self.input_weight = self.writer.create_random_array(gates_size, self.input_size)
        self.bias = self.writer.create_random_array(gates_size)
        self.hidden_weight = self.writer.create_random_array(gates_size, HIDDEN_SIZE)
        self.hidden_bias = self.writer.create_random_array(gates_size)
        has_hidden_bias = self.class_name == "RnnCell" or (self.class_name == "LSTM" and self.has_dropout)
        if not has_hidden_bias:
            self.hidden_bias[:] = 0

    def compute_states(self, x, normalize_projection=lambda projected: projected):
        activation = ACTIVATIONS[self.activation]
        inner_activation = ACTIVATIONS[self.inner_activation]
        h = c = np.zeros((len(x), HIDDEN_SIZE))
        outputs = []
        for step in x.swapaxes(0, 1):
            previous_state = (h, c)
            projected = normalize_projection(step @ self.input_weight.T + self.bias)
            gates = projected + h @ self.hidden_weight.T + self.hidden_bias
            if self.class_name == "LSTM":
                i, g, f, o = np.split(gates, 4, 1)
                c = inner_activation(f) * c + inner_activation(i) * activation(g)
                h = inner_activation(o) * activation(c)
            elif self.class_name == "GRU":
                r, z, _ = np.split(inner_activation(gates), 3, 1)
                n = activation(projected[:, -HIDDEN_SIZE:] + (r * h) @ self.hidden_weight[-HIDDEN_SIZE:].T)
                h = (1 - z) * n + z * h
            else:
                h = activation(gates)
            is_masked = ~step.any(1, keepdims=True) if self.mask_zero else False
            outputs.append(np.where(is_masked, 0, h))
            h, c = np.where(is_masked, previous_state, (h, c))
        return np.stack(outputs, 1)

    def encode(self, normalization=None):
        writer = self.writer
        size_key = "outputSize" if self.class_name == "GRU" else "hiddenSize"
        cell = writer.encode_module(
            self.class_name,
            inputSize=self.input_size,
            **{size_key: HIDDEN_SIZE},
            activation=writer.encode_module(self.activation),
            innerActivation=writer.encode_module(self.inner_activation),
            cell=self._encode_cell_graph(),
        )
        linear = writer.encode_linear(self.input_weight, self.bias)
        projection = writer.TimeDistributed(layer=linear, maskZero=self.mask_zero)
        if normalization:
            projection = writer.Sequential(projection, writer.TimeDistributed(layer=normalization))
        return writer.Recurrent(topology=cell, preTopology=None if self.has_dropout else projection)

    def _encode_linear(self, operand, gates):
        """`operand` is "x" or "h", and `gates` is a range."""
        rows = slice(gates.start * HIDDEN_SIZE, gates.stop * HIDDEN_SIZE)
        weight = (self.input_weight if operand == "x" else self.hidden_weight)[rows]
        bias = (self.bias if operand == "x" else self.hidden_bias)[rows]
        if not self.is_int8:
            return self.writer.encode_linear(weight, bias if bias.any() else None)
        return self.writer.encode_module(
            "quantized.Linear",
            inputSize=weight.shape[1],
            outputSize=len(weight),
            weight=self.writer.encode_int8_tensor(weight)[0],
            extra_fields=encode_field(4, self.writer.encode_tensor(bias)),
        )

    def _encode_gate_slice(self, gates):
        return self.writer.Narrow(
            dimension=2, offset=1 + gates.start * HIDDEN_SIZE, length=len(gates) * HIDDEN_SIZE
        )

    def _create_matmul_nodes(self, name, operand, gates, source):
        """Returns the nodes that multiply `source` by the weights of `gates`. The last one is `name`."""
        if not self.has_dropout:
            # preTopology has already multiplied the input.
            module = self._encode_gate_slice(gates) if operand == "x" else self._encode_linear(operand, gates)
            return {name: (module, source)}
        dropout = self.writer.Dropout(initP=0.5, scale=True)
        nodes = {f"drop_{name}{gate}": (dropout, source) for gate in gates}
        if len(gates) == 1:
            return nodes | {name: (self._encode_linear(operand, gates), *nodes)}
        for gate in gates:
            nodes[f"{name}{gate}"] = (
                self._encode_linear(operand, range(gate, gate + 1)),
                f"drop_{name}{gate}",
            )
        join = self.writer.JoinTable(dimension=2, nInputDims=0)
        return nodes | {name: (join, *(f"{name}{gate}" for gate in gates))}

    def _encode_cell_graph(self):
        writer = self.writer
        activation = writer.encode_module(self.activation)
        inner_activation = writer.encode_module(self.inner_activation)
        multiply = writer.CMulTable()
        add = writer.CAddTable()
        nodes = {"x": (writer.Input(),), "next_h": (writer.Identity(), "y")}
        if self.class_name == "RnnCell":
            nodes["h"] = (self._encode_linear("h", range(1)),)
            nodes |= {"gates": (add, "x", "h"), "y": (activation, "gates")}
            return writer.encode_graph(["x", "h"], ["y", "next_h"], **nodes)

        gate_names = "igfo" if self.class_name == "LSTM" else "rz"
        gates = range(len(gate_names))
        nodes |= {"h": (writer.Input(),), "gates": (add, "wx", "uh")}
        nodes |= self._create_matmul_nodes("wx", "x", gates, "x")
        nodes |= self._create_matmul_nodes("uh", "h", gates, "h")
        for index, gate in enumerate(gate_names):
            nodes[f"slice_{gate}"] = (self._encode_gate_slice(range(index, index + 1)), "gates")
            nodes[gate] = (activation if gate == "g" else inner_activation, f"slice_{gate}")
        if self.class_name == "GRU":
            nodes |= self._create_matmul_nodes("wn", "x", range(2, 3), "x")
            nodes |= self._create_matmul_nodes("un", "h", range(2, 3), "rh")
            nodes |= {
                "rh": (multiply, "h", "r"),
                "candidate_gate": (add, "wn", "un"),
                "n": (activation, "candidate_gate"),
                "zh": (multiply, "h", "z"),
                "zn": (multiply, "n", "z"),
                "n_minus_zn": (writer.CSubTable(), "n", "zn"),
                "y": (add, "n_minus_zn", "zh"),
            }
            return writer.encode_graph(["x", "h"], ["y", "next_h"], **nodes)

        nodes |= {
            "c": (writer.Input(),),
            "ig": (multiply, "i", "g"),
            "fc": (multiply, "f", "c"),
            "next_c": (add, "ig", "fc"),
            "activated_c": (activation, "next_c"),
            "y": (multiply, "activated_c", "o"),
        }
        graph = writer.encode_graph(["x", "h", "c"], ["y", "next_h", "next_c"], **nodes)
        nest_state = writer.ConcatTable(writer.SelectTable(index=1), writer.NarrowTable(offset=2, length=2))
        return writer.Sequential(writer.FlattenTable(), graph, nest_state)


def list_ops(model):
    return [node.op for node in model.graph.nodes]


@pytest.mark.parametrize(
    ("class_name", "options", "uses_kernel"),
    [
        ("RnnCell", {}, True),
        ("RnnCell", {"activation": "ReLU"}, True),
        ("RnnCell", {"activation": "Sigmoid"}, False),
        ("LSTM", {"mask_zero": True}, False),
        *(
            (class_name, {"inner_activation": inner, "has_dropout": has_dropout}, inner == "Sigmoid")
            for class_name, inner, has_dropout in itertools.product(
                ("LSTM", "GRU"), ("Sigmoid", "HardSigmoid"), (False, True)
            )
        ),
    ],
)
@pytest.mark.parametrize("is_int8", [False, True])
def test_cell_matches_numpy(writer, class_name, options, uses_kernel, is_int8):
    cell = RandomCell(writer, class_name, **options, is_int8=is_int8)
    x = writer.create_random_array(6, 5, 3)
    x[0, 1] = x[1, 3:] = 0
    model = bq.import_model(writer.save(cell.encode()), input_shape=x.shape[1:])
    expected = cell.compute_states(x)
    assert compute_relative_error(model.predict(x), expected) < (0.015 if is_int8 else 1e-5)
    assert (list_ops(model) == ["linear", "recurrent"]) == uses_kernel
    assert compute_relative_error(bq.quantize(model).predict(x), expected) < 0.02


@pytest.mark.parametrize("splits_input", [False, True])
def test_stacked_bidirectional_layer_matches_numpy(writer, splits_input):
    forward_cell = RandomCell(writer, "LSTM")
    backward_cell = RandomCell(writer, "LSTM")
    top_cell = RandomCell(writer, "GRU", input_size=2 * HIDDEN_SIZE)
    if splits_input:
        create_branches = writer.BifurcateSplitTable(dimension=3)
    else:
        create_branches = writer.ConcatTable(writer.Identity(), writer.Identity())
    backward_branch = writer.Sequential(writer.Reverse(dim=2), backward_cell.encode(), writer.Reverse(dim=2))
    merge = writer.JoinTable(dimension=3, nInputDims=0)
    birnn = writer.Sequential(
        create_branches, writer.ParallelTable(forward_cell.encode(), backward_branch), merge
    )
    root = writer.Sequential(writer.BiRecurrent(birnn, birnn=birnn, merge=merge), top_cell.encode())
    x = writer.create_random_array(2, 5, 6 if splits_input else 3)
    actual = bq.import_model(writer.save(root), input_shape=x.shape[1:]).predict(x)
    forward_states = forward_cell.compute_states(x[..., :3])
    backward_states = backward_cell.compute_states(x[:, ::-1, -3:])[:, ::-1]
    expected = top_cell.compute_states(np.concatenate([forward_states, backward_states], 2))
    assert compute_relative_error(actual, expected) < 1e-5


def test_batch_normalization_folds_into_projection(writer):
    cell = RandomCell(writer, "GRU")
    x = writer.create_random_array(2, 5, 3)
    mean = writer.create_random_array(3 * HIDDEN_SIZE)
    normalization = writer.BatchNormalization(
        runningMean=writer.encode_tensor(mean),
        runningVar=writer.encode_tensor(mean**2),
        eps=0.5,
        affine=False,
    )
    model = bq.import_model(writer.save(cell.encode(normalization)), input_shape=x.shape[1:])
    expected = cell.compute_states(x, lambda projected: (projected - mean) / np.sqrt(mean**2 + 0.5))
    assert compute_relative_error(model.predict(x), expected) < 1e-5
    assert list_ops(model) == ["linear", "recurrent"]


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_unrolled_golden_cell_matches_bigdl(name, tmp_path):
    root = schema.Module.FromString((GOLDEN_DIRECTORY / f"{name}.float.bigdl").read_bytes())
    (projection,) = (entry.value.module for entry in root.children[0].attrs if entry.key == "preTopology")
    (mask_zero,) = (entry.value for entry in projection.attrs if entry.key == "maskZero")
    mask_zero.flag = True
    (tmp_path / "masked.model").write_bytes(root.SerializeToString())
    model = bq.import_model(tmp_path / "masked.model", input_shape=(7, 12))
    golden = np.load(GOLDEN_DIRECTORY / f"{name}.npz")
    assert "recurrent" not in list_ops(model)
    assert compute_relative_error(model.predict(golden["input"]), golden["float_output"]) < 1e-5
