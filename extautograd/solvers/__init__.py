"""The linear solves behind `implicit` and `odeint`, and the checks of their answers."""
