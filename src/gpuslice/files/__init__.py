"""Reading the files people hand us, and writing our own."""
