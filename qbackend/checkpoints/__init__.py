"""Reading models from folders, the hub and memory, and saving them.

Start at source.py for what loading needs of a model's source, pretrained.py for reading, and save.py for writing.
"""
