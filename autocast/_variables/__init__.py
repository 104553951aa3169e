"""The scope, and the variables that obey it."""
