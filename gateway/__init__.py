"""HTTP: authentication, tenants, wire protocols and text."""
