"""`qbackend serve`: transformers' OpenAI-compatible server over a model that qbackend has loaded.

That server has no public API. `api` and `runner` subclass its insides, so they work with one release of transformers.
"""
