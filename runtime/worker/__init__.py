"""The answering side: an agent at work."""
