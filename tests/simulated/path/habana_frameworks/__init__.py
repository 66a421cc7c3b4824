"""Stands in for the Gaudi bridge. Importing `habana_frameworks.torch` installs the simulated card."""
