"""Calibration: the data, and the pass that quantizes each layer from the inputs that reach it."""
