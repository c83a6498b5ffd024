"""Backends turn a Program into something that runs. They never see a policy."""
