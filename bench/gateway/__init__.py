"""`covey bench gateway`: calls, open streams and tokens, through a gateway in its own process."""
