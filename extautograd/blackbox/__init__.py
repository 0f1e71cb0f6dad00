"""Gradients for functions that are rough, or have many inputs."""
