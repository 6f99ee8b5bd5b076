"""Time-dependent parameters, and the layers' operators, none of which keeps per-sample weights."""
