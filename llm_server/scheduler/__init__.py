"""The job and its states, fair order, slots and leases, wait estimates, and events."""
