"""What the mainloops share."""
