"""What runs in the caller's process, or in a task that makes a call."""
