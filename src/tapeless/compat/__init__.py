"""Older projects' call signatures, as thin adapters. Import the one that you need."""
