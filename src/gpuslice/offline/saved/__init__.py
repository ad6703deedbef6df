"""Reading a snapshot from the files that a user has saved."""
