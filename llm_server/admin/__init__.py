"""The status page, the admin pages and the metrics."""
