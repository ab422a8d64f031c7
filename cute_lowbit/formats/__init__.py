"""A folder for each format of weights. `registry` lists them."""
