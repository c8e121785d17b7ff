"""Reads input files: listing, storage access, input splits, and one subpackage for each family of formats."""
