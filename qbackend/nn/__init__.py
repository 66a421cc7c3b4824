"""The modules that replace linear layers and experts, and tools for module trees."""
