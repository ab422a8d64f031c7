"""Eight truth values to a byte, as NumPy and FlashInfer have it."""
