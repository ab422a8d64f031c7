"""QTIP: trellis-coded weights between two Hadamard transforms."""
