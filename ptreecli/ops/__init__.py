"""What the commands do. These functions return data and print nothing."""
