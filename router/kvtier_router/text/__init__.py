"""Chats and text to tokens and block keys, and tokens back to text."""
