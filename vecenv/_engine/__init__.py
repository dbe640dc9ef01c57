"""The engine behind every face. Imports point down: pool, crew, worker, protocol."""
