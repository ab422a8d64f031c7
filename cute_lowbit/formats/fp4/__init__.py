"""NVFP4 and MXFP4: 4-bit floats with a scale for each 16 or 32 inputs."""
