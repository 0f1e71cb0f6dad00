"""The Functions that the lessons derive, and the machinery that they share."""
