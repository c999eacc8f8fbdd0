"""Voting, measured on recorded votes and on live fleets."""
