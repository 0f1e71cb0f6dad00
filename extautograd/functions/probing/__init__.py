"""The machinery behind `finite_difference` and the other wrappers that probe a function."""
