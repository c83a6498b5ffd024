"""Gradient descent on a Program: on a CPU, a GPU or several processes, with checkpoints."""

from depthc.training.memory import limit_kernel_caches

limit_kernel_caches()
