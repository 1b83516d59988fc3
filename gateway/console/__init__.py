"""The operator's console: static pages, which get their data from the admin routes."""
