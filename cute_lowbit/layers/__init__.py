"""The `nn.Module`s. Each repacks once and holds one packed copy of its weights."""
