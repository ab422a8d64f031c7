"""Which kernel runs where: devices, tile choice, the compile cache and launches."""
