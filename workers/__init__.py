"""The processes that hold engine slots and run generations."""
