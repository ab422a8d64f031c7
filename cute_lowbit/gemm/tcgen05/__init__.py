"""`tcgen05`, for sm_100a and its relatives. It has run only in the simulator."""
