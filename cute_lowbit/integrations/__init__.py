"""What other programs load to use our layers. The package depends on none of them."""
