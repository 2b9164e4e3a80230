"""One Flask blueprint for each dialect, each a translation onto the pipeline."""
