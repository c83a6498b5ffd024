"""The user's model, and what transformers knows about it."""

from depthc.sources.model import Model, SourceModel, weights_fingerprint

__all__ = ["Model", "SourceModel", "weights_fingerprint"]
