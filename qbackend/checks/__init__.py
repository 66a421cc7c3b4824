"""The load check: each kernel and block against the CPU reference."""
