"""What all formats share: packed weights, the linear layer, and sharding."""
