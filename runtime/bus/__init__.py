"""NATS, as covey uses it: connections, links between neighbours, and stores."""
