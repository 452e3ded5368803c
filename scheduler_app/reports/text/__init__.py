"""Lines and sentences, for a terminal or a page."""
