"""The tape, what a replay must restore, and the memory strategies."""
