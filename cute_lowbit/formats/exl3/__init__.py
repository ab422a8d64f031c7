"""EXL3, turboderp's trellis format for exllamav3."""
