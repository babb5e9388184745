"""Previews, label colours and HTML pages."""
