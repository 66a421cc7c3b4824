"""The suite that every backend, kernel, quantizer and format is held to. docs/plugins.md describes it."""
