"""What the notebooks need: grading, plot style and the command line."""
