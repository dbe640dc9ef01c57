"""What an env carries from one episode to the next: taking it as plain data, and giving it back."""
