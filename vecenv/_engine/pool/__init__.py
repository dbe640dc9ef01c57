"""The parent side: dispatch, gather, logs, the journal and recovery."""
