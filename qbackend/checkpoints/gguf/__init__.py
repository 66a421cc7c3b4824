"""Reading GGUF, the format of llama.cpp. Start at source.py."""
