"""Low-bit LLM weights, multiplied without being expanded in memory."""
