"""Small services that every layer may use."""
