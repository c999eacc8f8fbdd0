"""A seeded run of faults, judged from a record that is kept outside covey."""
