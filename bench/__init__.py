"""The benchmark against other libraries. Run it from a checkout with `python -m bench`."""
