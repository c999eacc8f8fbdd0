"""`covey demo`: a fleet finds the key terms of real documents while two of its agents fail."""
