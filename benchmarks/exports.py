"""Writes the float ONNX files, with PyTorch. Each has a dynamic batch size and one output."""

import itertools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.data import Split


class WrappedNetwork(nn.Module):
    """A network with another `forward`."""

    def __init__(self, network: nn.Module, forward: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.network = network
        self.run = forward

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.run(self.network, *inputs)


def export_network(
    network: nn.Module, example: dict[str, torch.Tensor], path: Path, ragged: bool = False
) -> None:
    axes = {0: "rows", 1: "tokens"} if ragged else {0: "rows"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network.eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=["output"],
            dynamic_axes={**dict.fromkeys(example, axes), "output": {0: "rows"}},
            opset_version=17,
            dynamo=False,
        )


def export_image_classifier(hub_id: str, image_size: int, path: Path) -> None:
    image = {"input": torch.zeros(2, 3, image_size, image_size)}
    if hub_id.startswith("timm/"):
        import timm

        return export_network(timm.create_model(f"hf-hub:{hub_id}", pretrained=True), image, path)
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained(hub_id, attn_implementation="eager")
    export_network(WrappedNetwork(network, lambda network, pixels: network(pixels).logits), image, path)


def export_text_embedder(hub_id: str, path: Path) -> None:
    """A BERT or DistilBERT encoder with mean pooling and L2 normalization."""
    from transformers import AutoModel

    def embed_tokens(bert: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = bert.embeddings(ids)
        attention_bias = (1.0 - mask[:, None, None, :].float()) * -10000.0
        is_distilbert = hasattr(bert, "transformer")
        for layer in (bert.transformer if is_distilbert else bert.encoder).layer:
            states = (_run_distilbert_layer if is_distilbert else _run_bert_layer)(
                layer, states, attention_bias
            )
        return nn.functional.normalize((states * mask[..., None].float()).sum(dim=1))

    network = AutoModel.from_pretrained(hub_id, attn_implementation="eager")
    example = {name: torch.ones(2, 8, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    export_network(WrappedNetwork(network, embed_tokens), example, path, ragged=True)


def export_token_classifier(hub_id: str, path: Path) -> None:
    """A BERT encoder with logits for each token."""
    from transformers import AutoModelForTokenClassification

    def classify_tokens(network: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = network.bert.embeddings(ids)
        attention_bias = (1.0 - mask[:, None, None, :].float()) * -10000.0
        for layer in network.bert.encoder.layer:
            states = _run_bert_layer(layer, states, attention_bias)
        return network.classifier(states)

    network = AutoModelForTokenClassification.from_pretrained(hub_id, attn_implementation="eager")
    example = {name: torch.ones(2, 8, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    export_network(WrappedNetwork(network, classify_tokens), example, path, ragged=True)


def export_encoder(hub_id: str, path: Path) -> None:
    """Any encoder as transformers computes it, with mean pooling and L2 normalization."""
    from transformers import AutoModel

    def embed_tokens(encoder: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((states * mask[..., None].float()).sum(dim=1))

    network = AutoModel.from_pretrained(hub_id, attn_implementation="eager")
    example = {name: torch.ones(2, 8, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    export_network(WrappedNetwork(network, embed_tokens), example, path, ragged=True)


def _run_bert_layer(layer: Any, states: torch.Tensor, attention_bias: torch.Tensor) -> torch.Tensor:
    attention = layer.attention.self
    attended = _compute_attention(
        (attention.query, attention.key, attention.value),
        attention.attention_head_size,
        states,
        attention_bias,
    )
    states = layer.attention.output(attended, states)
    return layer.output(layer.intermediate(states), states)


def _run_distilbert_layer(layer: Any, states: torch.Tensor, attention_bias: torch.Tensor) -> torch.Tensor:
    attention = layer.attention
    attended = _compute_attention(
        (attention.q_lin, attention.k_lin, attention.v_lin),
        attention.attention_head_size,
        states,
        attention_bias,
    )
    states = layer.sa_layer_norm(attention.out_lin(attended) + states)
    return layer.output_layer_norm(layer.ffn(states) + states)


def _compute_attention(
    projections: tuple[nn.Linear, ...], head_size: int, states: torch.Tensor, attention_bias: torch.Tensor
) -> torch.Tensor:
    """Self-attention, in the form that ONNX Runtime's optimizer fuses. It does not match that of transformers 5."""
    width = projections[0].out_features
    head_shape = (*states.shape[:2], width // head_size, head_size)
    query, key, value = (project(states).view(head_shape).permute(0, 2, 1, 3) for project in projections)
    weights = (query @ key.transpose(-1, -2) / head_size**0.5 + attention_bias).softmax(dim=-1)
    return (weights @ value).permute(0, 2, 1, 3).reshape(*states.shape[:2], width)


def build_mlp(*widths: int) -> nn.Sequential:
    pairs = ((nn.Linear(*sizes), nn.ReLU()) for sizes in itertools.pairwise(widths))
    return nn.Sequential(*[*itertools.chain(*pairs)][:-1])


def export_random_mlp(widths: tuple[int, ...], path: Path) -> None:
    torch.manual_seed(0)
    network = build_mlp(*widths)
    for weight in network.parameters():
        if weight.ndim == 2:
            nn.init.kaiming_normal_(weight)
    export_network(network, {"input": torch.zeros(2, widths[0])}, path)


def export_random_recurrent(cell: str, steps: int, features: int, width: int, path: Path) -> None:
    """Two LSTM or GRU layers, and ten scores from the last step."""
    torch.manual_seed(0)
    layers = getattr(nn, cell)(features, width, 2, batch_first=True)
    modules = nn.ModuleList([layers, nn.Linear(width, 10, bias=False)])
    network = WrappedNetwork(modules, lambda modules, series: modules[1](modules[0](series)[0][:, -1]))
    export_network(network, {"input": torch.zeros(2, steps, features)}, path)


def export_trained_mlp(split: Split, epochs: int, path: Path) -> None:
    """A classifier of raw columns, with its scaler inside."""
    torch.manual_seed(0)
    mean, std = torch.tensor(split.train.mean(axis=0)), torch.tensor(split.train.std(axis=0))
    std[std == 0] = 1
    layers = build_mlp(len(mean), 256, 128, split.train_targets.max() + 1)
    network = WrappedNetwork(layers, lambda layers, raw: layers((raw - mean) / std))
    train_network(network, {"input": split.train}, split.train_targets, nn.functional.cross_entropy, epochs)
    export_network(network, {"input": torch.tensor(split.train[:2])}, path)


def export_trained_recommender(split: Split, path: Path) -> None:
    """An MLP over a user's and a movie's embeddings."""
    torch.manual_seed(0)
    tables = [
        nn.Embedding(max(ids.max(), split.test.rows[name].max()) + 1, 32) for name, ids in split.train.items()
    ]
    for table in tables:
        nn.init.normal_(table.weight, std=0.05)
    network = WrappedNetwork(
        nn.ModuleList([*tables, build_mlp(64, 128, 64, 1)]),
        lambda modules, user, movie: modules[2](torch.cat([modules[0](user), modules[1](movie)], dim=1)),
    )
    train_network(network, split.train, split.train_targets[:, None], nn.functional.mse_loss, 3)
    export_network(network, {name: torch.tensor(ids[:2]) for name, ids in split.train.items()}, path)


def train_network(
    network: nn.Module, inputs: dict[str, Any], targets: np.ndarray, loss: Callable, epochs: int
) -> None:
    tensors = {name: torch.tensor(column) for name, column in inputs.items()}
    expected = torch.tensor(targets)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    for _ in range(epochs):
        for indices in torch.randperm(len(expected)).split(256):
            optimizer.zero_grad()
            loss(network(*(column[indices] for column in tensors.values())), expected[indices]).backward()
            optimizer.step()
