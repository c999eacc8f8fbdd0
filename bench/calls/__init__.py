"""Request and reply: covey beside hand-written nats-py and beside other frameworks."""
