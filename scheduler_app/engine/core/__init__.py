"""The coordinator's decisions: events in, commands out. No I/O, clock or tensor."""
