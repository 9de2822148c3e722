"""Adapters for host frameworks. Import the one that you use."""
