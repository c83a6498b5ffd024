"""Path search, its controls, and the routers that learn from it."""
