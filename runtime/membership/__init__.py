"""Who is in the fleet, and who has gone silent."""
