"""The tape, what a replay must restore, and running steps under each strategy."""
