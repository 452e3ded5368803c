"""The inventory, and a read-only view of the records."""

from scheduler_app.admin import history, nodes, outbox, records, rentals

__all__ = ["history", "nodes", "outbox", "records", "rentals"]
