"""Who may call: accounts, keys, sign-in sessions and rate limits."""
