"""What happened: the ledger, its aggregates, recent requests and the audit log."""
