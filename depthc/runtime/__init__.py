"""Runs artifacts. Imports no torch, and stays valid on Python 3.8, which edge boards ship."""

import os

# ONNX Runtime's own builds upload usage events unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
