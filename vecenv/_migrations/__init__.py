"""Reading the stored formats of earlier releases. Each loader says which version it has met."""
