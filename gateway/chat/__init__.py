"""What the chat protocols have in common: conversations, tools and structured output."""
