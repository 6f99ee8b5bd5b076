"""Chains of polygon folds, whose backward needs no stored states."""
