"""Building and calling native code."""
