"""The code that runs on CPU threads. Each task is a function that writes it, given its constants."""
