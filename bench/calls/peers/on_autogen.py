"""AutoGen's gRPC runtime. Its host process takes the place of the NATS server."""

import contextlib
from collections.abc import AsyncIterator

from autogen_core import AgentId, BaseAgent, MessageContext, try_get_known_serializers_for_type
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost

from covey.bench.calls.peers import Call, PeerWork, perform


class Echo(BaseAgent):
    async def on_message_impl(self, message: PeerWork, ctx: MessageContext) -> PeerWork:
        return await perform(message)


async def host(address: str) -> object:
    server = GrpcWorkerAgentRuntimeHost(address)
    server.start()
    return server


async def _runtime(address: str) -> GrpcWorkerAgentRuntime:
    runtime = GrpcWorkerAgentRuntime(address)
    runtime.add_message_serializer(try_get_known_serializers_for_type(PeerWork))
    await runtime.start()
    return runtime


async def serve(address: str) -> object:
    runtime = await _runtime(address)
    await Echo.register(runtime, "echo", lambda: Echo("echo"))
    return runtime


@contextlib.asynccontextmanager
async def client(address: str) -> AsyncIterator[Call]:
    runtime = await _runtime(address)
    try:
        yield lambda work: runtime.send_message(work, AgentId("echo", "default"))
    finally:
        await runtime.stop()
