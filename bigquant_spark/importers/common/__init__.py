"""What several importers share: the options, the layout-aware graph builder and its tensor operations."""
