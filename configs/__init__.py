"""Data files, installed as `qbackend.configs`."""
