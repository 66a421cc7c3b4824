"""The built-in backends. Each uses only `qbackend.plugin`, as an outside plugin would."""
