"""What the layers above see of the bus."""

from nats.aio.msg import Msg as BusMessage
from nats.aio.subscription import Subscription

__all__ = ["BusMessage", "Subscription"]
