"""Steps that stay on a GPU from drafting to the walk down the tree."""
