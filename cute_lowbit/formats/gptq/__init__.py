"""GPTQ: integers of 2 to 8 bits, with a scale and a zero point for each group of inputs."""
