"""Tells the LangChain handlers in `config["callbacks"]` of a graph's run and of each node's.

Only a run that has callbacks loads this, so others pay nothing for LangChain.
"""

import copy
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
    var_child_runnable_config,
)

from covey.runtime.core.bridge import running_loop
from covey.workflows.engine.options import RunOptions
from covey.workflows.engine.runtime import current, get_config
from covey.workflows.graph.nodes import Action
from covey.workflows.graph.plan import Blueprint


def _manager(config: Any, *, awaits: bool) -> Any:
    if awaits and running_loop():
        return get_async_callback_manager_for_config(config)
    return get_callback_manager_for_config(config)


async def _done(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _traced_action(action: Action) -> Action:
    def descend(span: Any, extras: dict[str, Any]) -> None:
        """Each call has its own context, so the models and tools that it uses report to it."""
        config: Any = {**get_config(), "callbacks": span.get_child()}
        var_child_runnable_config.set(config)
        extras.update({name: config for name, kind in action.extras.items() if kind == "config"})

    def call(state: Any, **extras: Any) -> Any:
        span = _manager(get_config(), awaits=False).on_chain_start(None, state, name=action.name)
        descend(span, extras)
        try:
            result = action.function(state, **extras)
        except BaseException as error:
            span.on_chain_error(error)
            raise
        span.on_chain_end(result)
        return result

    async def acall(state: Any, **extras: Any) -> Any:
        def work(span: Any) -> Any:
            descend(span, extras)
            return action.function(state, **extras)

        return await _in_span(get_config(), action.name, state, work)

    traced = copy.copy(action)
    traced.function = acall if action.is_async else call
    return traced


async def _in_span(config: Any, name: str, given: Any, work: Callable[[Any], Any]) -> Any:
    span = await _done(_manager(config, awaits=True).on_chain_start(None, given, name=name))
    try:
        result = await work(span)
    except BaseException as error:
        await _done(span.on_chain_error(error))
        raise
    await _done(span.on_chain_end(result))
    return result


async def traced(
    graph: Blueprint,
    options: RunOptions,
    given: Any,
    run: Callable[[Blueprint, RunOptions], Awaitable[Any]],
) -> Any:
    """Call `run` with a graph and options that report to the handlers."""
    config, parent = options.config, current.get()
    inherited = parent and config["callbacks"] is parent.run.config.get("callbacks")
    if inherited and (of_node := var_child_runnable_config.get()):
        config = {**config, "callbacks": of_node.get("callbacks")}
    nodes = {name: replace(n, action=_traced_action(n.action)) for name, n in graph.nodes.items()}

    def work(span: Any) -> Any:
        inner = replace(options, config={**config, "callbacks": span.get_child()})
        return run(replace(graph, nodes=nodes), inner)

    return await _in_span(config, config.get("run_name") or graph.name, given, work)
