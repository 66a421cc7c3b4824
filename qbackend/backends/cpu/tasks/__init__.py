"""The code that runs on CPU threads.

A task is a function `task(e, frame, *constants)` that runs once, at compile time, and emits LLVM IR.
`vectors.py` explains how to read one. Its constants are compiled in, while its run-time arguments come
from `Item.next_arguments`, in the order in which the modules one level up gave them to `Program.add`.
"""
