"""The fast paths of `model(...)` and `generate()`."""
