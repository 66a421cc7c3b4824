"""The plugin API, which `qbackend.plugin` exports.

Start with `weights`, the one description of a quantized weight. The four kinds of plugin all speak it:
a `quantizer` makes one, a `format` reads and writes one, and a `kernel` multiplies by one, on a `backend`'s device.
"""
