"""The parent side: `Pool`, and the parts that it is made of."""
