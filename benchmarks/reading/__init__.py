"""What reading a file costs."""
