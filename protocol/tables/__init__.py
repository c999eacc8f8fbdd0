"""Tables as people save them: CSV and JSON Lines."""
