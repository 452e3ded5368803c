"""What renting has cost, and what a dry run says that it will cost."""
