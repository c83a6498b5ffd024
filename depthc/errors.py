"""The errors that a user can cause. Each message gives the place, what was found and a remedy."""

from __future__ import annotations


class DepthcError(ValueError):
    """Base of every error that depthc raises on purpose. The command line exits with 2 on it."""


class CaptureError(DepthcError):
    """The model cannot be loaded, exported or split into blocks."""


class PolicyError(DepthcError):
    """The policy is malformed, or does not fit the model."""


class ProgramError(DepthcError):
    """A Program breaks a rule of the IR."""


class BackendError(DepthcError):
    """The target cannot run this program."""


class DataError(DepthcError):
    """The data is unreadable, unclear or too small."""


class TrainingError(DepthcError):
    """A training run has bad settings, diverged or collapsed, or cannot use its checkpoint."""


class SearchError(DepthcError):
    """A search has bad settings, or its folder holds another one."""


class InputError(DepthcError):
    """The tensors or texts given to a compiled model are not ones that it takes."""


class ArtifactError(DepthcError):
    """An artifact is missing, damaged or too new, or cannot be written."""


def summary_of(error: BaseException) -> str:
    """The first line of a library's error, which is often pages long, for use inside ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
