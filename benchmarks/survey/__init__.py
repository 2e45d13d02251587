"""Times a sample of everything that a user can call, and lists the worst cases first."""
