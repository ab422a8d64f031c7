"""Plans, and how they come to run: devices, the compiler, its cache and launches."""
