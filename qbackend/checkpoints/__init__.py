"""Reading models from folders, the hub and memory, and saving them."""
