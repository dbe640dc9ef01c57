"""The Gymnasium face of the engine."""
