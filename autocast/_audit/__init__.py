"""Finds where a program loses precision."""
