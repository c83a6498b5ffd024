"""From a model to a Program: capture, the ops, the verifier, the printer and the FLOP count."""
