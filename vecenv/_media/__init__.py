"""Pictures, windows and video. Workers import this package, so heavy imports wait for use."""
