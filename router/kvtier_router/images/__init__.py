"""Images in chats: reading them, showing them to a template, and their tokens in a prompt. No pixel is decoded here."""
