from .pipeline import optimize_graph, remove_fake_quantization
from .verifier import verify_graph

__all__ = ["optimize_graph", "remove_fake_quantization", "verify_graph"]
