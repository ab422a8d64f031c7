"""`mma.sync`, for sm_80 and up."""
