"""The inventory, and a read-only view of the records."""

from scheduler_app.admin import nodes, outbox, records, rentals

__all__ = ["nodes", "outbox", "records", "rentals"]
