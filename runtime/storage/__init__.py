"""Keyed values, logs and blobs on JetStream."""
