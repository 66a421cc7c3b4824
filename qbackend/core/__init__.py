"""The weight description, the four kinds of plugin, and their registry."""
