"""Full-size models with random weights. standin.py writes them."""
