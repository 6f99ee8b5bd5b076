"""Choosing a back end, and loading the native library."""
