"""The user's model, and what transformers knows about it."""

from depthc.sources.model import Model, SourceModel, Trusted, weights_fingerprint

__all__ = ["Model", "SourceModel", "Trusted", "weights_fingerprint"]
