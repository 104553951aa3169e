"""Chooses the formats and the codes of weights from data."""
