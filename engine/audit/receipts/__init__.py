"""What a tenant can hold and check for itself: receipts for its responses, and statements about a period."""
