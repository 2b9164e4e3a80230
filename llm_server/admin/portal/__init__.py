"""The /account page, where people sign in and look after their own keys."""
