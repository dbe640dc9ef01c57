"""What the parent and its workers agree on: messages, memory layout and infos."""
