"""The engine behind every adapter. Imports point down: pool, transport, worker."""
