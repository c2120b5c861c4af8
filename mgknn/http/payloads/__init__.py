"""Payloads as JSON and as columns. Workers run some of this, and need not have the http extra."""
