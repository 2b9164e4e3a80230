"""What accounts store: responses, files and batches."""
