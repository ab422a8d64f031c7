"""`mma.sync` for many tokens, on sm_80 and up."""
