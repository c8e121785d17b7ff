"""Reverse-mode automatic differentiation of the graph nodes that layers build."""
