"""Errors, file helpers and type aliases."""
