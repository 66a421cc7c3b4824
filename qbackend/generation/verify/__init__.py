"""Checks each fast path against the modules that it stands in for."""
