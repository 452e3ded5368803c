"""Who someone is (sessions, one-time links, tokens) and what they may do."""
