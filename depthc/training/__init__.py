"""Gradient descent on a Program: on a CPU, a GPU or several processes, with checkpoints."""
