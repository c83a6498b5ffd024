"""Budget: fits exits and skip gates to a frozen model, then tests a promise on held-out rows."""
