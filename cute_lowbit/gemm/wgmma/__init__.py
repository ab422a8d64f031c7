"""`wgmma`, for sm_90a."""
