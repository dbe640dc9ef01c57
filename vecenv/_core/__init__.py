"""What every layer may use: errors, system calls, trees, masks, messages and the archive."""
