"""Whole models of well-known shapes, with random weights, each written once for all libraries."""
