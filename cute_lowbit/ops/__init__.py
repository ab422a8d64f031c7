"""The work around products. Each operation has a plan, a reference and a kernel."""
