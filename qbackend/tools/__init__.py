"""What the commands do beyond loading."""
