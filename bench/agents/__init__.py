"""What model agents and supervisors cost, apart from the model."""
