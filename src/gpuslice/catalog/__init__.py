"""What clouds offer: built-in specifications, and prices from SkyPilot's catalog."""
