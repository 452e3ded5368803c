"""One run from claim to end: its lease, its nodes, the engine, and recording."""
