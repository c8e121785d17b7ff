"""A real model that logs what the workers do with it."""

import hashlib
import json
import os

import numpy as np

from bigquant_spark.model import FloatModel, QuantizedModel
from bigquant_spark.ops import GraphBuilder


class SpyModel(QuantizedModel):
    @classmethod
    def from_model(cls, model, log):
        return cls(model.graph, model.frontend, report={"log": str(log)})

    @property
    def content_hash(self):
        return hashlib.sha256(self.report["log"].encode()).hexdigest()

    def _log_event(self, **event):
        with open(self.report["log"], "a") as log:
            log.write(json.dumps({"pid": os.getpid(), **event}) + "\n")

    def __setstate__(self, state):
        super().__setstate__(state)
        self._log_event(loads=1)

    def score_arrow(self, columns, top_k=None, threads=None, **options):
        self._log_event(rows=len(columns[0]), threads=threads)
        return super().score_arrow(columns, top_k, threads, **options)

    def read_events(self, key):
        if not os.path.exists(self.report["log"]):
            return []
        with open(self.report["log"]) as log:
            return [event for event in map(json.loads, log) if key in event]

    def pop_scored_row_count(self):
        row_count = sum(event["rows"] for event in self.read_events("rows"))
        open(self.report["log"], "w").close()
        return row_count


def build_wide_model(*widths):
    """A float MLP whose layers are large enough to be shared between workers."""
    rng = np.random.default_rng(widths)
    builder = GraphBuilder()
    value = builder.add_input("features", "float32", widths[:1])
    for shape in zip(widths[1:], widths, strict=False):
        weight = rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
        value = builder.add_node("linear", value, weights={"weight": weight})
    return FloatModel(builder.build_graph({"y": value}))
