"""From a role's options to pydantic-ai's models, with their keys and rate limiters."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, cast
from urllib.parse import urlsplit

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from covey.agents.llm.options import Endpoint, ModelOptions, Price
from covey.agents.llm.pricing import is_priced
from covey.agents.llm.rate_limiter import RateLimiter
from covey.agents.secrets import configured, expand, hide
from covey.protocol import ConfigError, suggest
from covey.runtime import Fleet
from covey.runtime.durable.rate_window import LONGEST_REQUEST

# Retries are made in one place, where the fleet can see them, so the provider's client makes none.
_SETTINGS = {"timeout": 120.0, "request_timeout": LONGEST_REQUEST, "max_retries": 0}
_COMPATIBLE = "openai-chat"
_TEST_MODEL = "test"  # This is pydantic-ai's test model, which needs no provider.
_MODELS_KEPT = 32
# Servers with OpenAI's chat interface, whose differences pydantic-ai's profiles describe.
_DIALECTS = (_COMPATIBLE, "ollama", "deepseek")
_HOSTS = {"api.deepseek.com": "deepseek", "ollama.com": "ollama"}
_OLLAMA_PORT = ":11434"
_DEEPSEEK_NAME = re.compile(r"deepseek-(chat|reasoner|flash|v\d[\d.]*-(pro|flash))")
_OPENAI_NAME = re.compile(r"(gpt-\d|chatgpt-|o\d)[^:]*")
# These cache a prompt only when they are asked to.
_CACHE_ON_REQUEST = ("anthropic", "bedrock", "openrouter")
# What a provider's first request imports.
_OPENAI_MODULES = (
    "pydantic_ai.models.openai",
    "pydantic_ai.providers.openai",
    "openai.resources.chat.chat",
)
_MODULES = {
    "anthropic": ("pydantic_ai.models.anthropic", "anthropic.resources.beta.messages.messages"),
    "openai": (*_OPENAI_MODULES, "openai.resources.responses.responses"),
    **dict.fromkeys(_DIALECTS, _OPENAI_MODULES),
}


@dataclass(frozen=True)
class Target:
    """One model that a request may go to."""

    model: Model
    settings: ModelSettings
    limiter: RateLimiter
    price: Price | None = None

    @cached_property
    def is_priced(self) -> bool:
        return is_priced(self.model, self.price)

    @property
    def caches_by_default(self) -> bool:
        return self.model.system in _CACHE_ON_REQUEST and "cache" not in self.settings


def _provider_and_name(model: str) -> tuple[str, str]:
    """A name may hold a colon of its own, as "llama3:8b" does."""
    provider, colon, name = model.strip().partition(":")
    try:
        infer_provider_class(provider.lower() if colon else "")
    except ValueError:
        return "", model.strip()
    except ImportError as error:
        raise ConfigError(str(error)) from None
    return provider.lower(), name


def late_imports(options: ModelOptions) -> list[str]:
    """The modules that the role's own model will need, found without importing any."""
    kind = options.model.partition(":")[0].strip().lower() if isinstance(options.model, str) else ""
    provider = _MODULES.get(kind, _OPENAI_MODULES if options.base_url else ())
    return [*provider, "genai_prices.data", "covey.agents.llm.warm_up"]


def _settings(endpoint: Endpoint, provider: str) -> ModelSettings:
    known, settings = ModelSettings.__annotations__, dict[str, Any](_SETTINGS)
    prefixes = (f"{provider}_", "openai_") if provider in _DIALECTS else f"{provider}_"
    for key, value in endpoint.settings.items():
        name = key.lower().replace("-", "_")
        if name == "max_retries":
            raise ConfigError("`max_retries` would multiply the role's own. Set `retries` instead.")
        if name not in known and not name.startswith(prefixes):
            raise ConfigError(f"There is no model setting {key!r}. {suggest(key, known)}")
        is_headers = name == "extra_headers"
        settings[name] = {k: expand(v) for k, v in value.items()} if is_headers else value
    if not 0 < settings["request_timeout"] <= LONGEST_REQUEST:
        raise ConfigError(f"`request_timeout` must be over 0 and at most {LONGEST_REQUEST:g} s.")
    return cast(ModelSettings, settings)


def _dialect(address: str, name: str) -> str:
    """The provider that an OpenAI-compatible address belongs to, as far as can be told."""
    place = urlsplit(address)
    if place.netloc.endswith(_OLLAMA_PORT):
        return "ollama"
    by_name = "deepseek" if _DEEPSEEK_NAME.fullmatch(name) else _COMPATIBLE
    return _HOSTS.get(place.hostname or "", by_name)


def _connect(endpoint: Endpoint) -> tuple[str, str, Provider[Any]]:
    """The kind of provider, the model's name there, and a client for it."""
    (kind, name), given = _provider_and_name(str(endpoint.model)), {}
    if address := expand(endpoint.base_url.strip()):
        if not address.lower().startswith(("http://", "https://")):
            raise ConfigError("`base_url` must start with http:// or https://.")
        # The provider's usual key is never sent to another address unless it is named.
        given = {"base_url": address, "api_key": "none"}
        # Few servers but OpenAI's own have its newer interface.
        kind = _dialect(address, name) if kind in ("", "openai") else kind
    if not kind:
        raise ConfigError(
            f'The model {name!r} has no known provider. Write "provider:name", such as '
            '"anthropic:claude-sonnet-5-5", or give the `base_url` that serves it.'
        )
    if endpoint.api_key_env:
        given["api_key"] = configured(endpoint.api_key_env)
    try:
        return kind, name, infer_provider_class(kind)(**given)
    except (UserError, TypeError) as error:
        raise ConfigError(f"{endpoint.model} cannot be used: {hide(str(error))}") from None


class _ProviderClient:
    """One provider at one address, with one key."""

    def __init__(self, endpoint: Endpoint, fleet: Fleet | None) -> None:
        self.provider: Provider[Any] | None = None
        self.other = lru_cache(_MODELS_KEPT)(self._other)
        is_test_model = endpoint.model == _TEST_MODEL and not endpoint.base_url
        model = infer_model(_TEST_MODEL) if is_test_model else endpoint.model
        if not isinstance(model, Model):
            self._kind, name, self.provider = _connect(endpoint)
            model = self._model(name, self.provider)
        limiter = RateLimiter(
            (model.base_url or model.model_name).rstrip("/"), endpoint.limits, fleet
        )
        self.target = Target(model, _settings(endpoint, model.system), limiter, endpoint.price)

    def _model(self, name: str, provider: Provider[Any]) -> Model:
        model = infer_model(f"{self._kind}:{name}", lambda _: provider)
        if self._kind not in _DIALECTS:
            return model
        # Otherwise a stream that a proxy cuts off would pass for a whole answer.
        profile = {**model.profile, "openai_chat_streaming_requires_finish_reason": True}
        # Only OpenAI needs the newer field. Many other servers ignore it, which would lift the cap.
        is_openai = urlsplit(provider.base_url).hostname == "api.openai.com"
        if not (is_openai or _OPENAI_NAME.fullmatch(name)):
            profile["openai_chat_supports_max_completion_tokens"] = False
        return cast(Model, cast(Any, type(model))(name, provider=provider, profile=profile))

    def _other(self, model: str) -> Target | None:
        """Another model at this provider, unless the name says that it is elsewhere."""
        kind, name = _provider_and_name(model)
        if self.provider is None or kind not in ("", self._kind, self.target.model.system):
            return None
        # The role's `price` is for its own model alone.
        price = self.target.price if name == self.target.model.model_name else None
        return Target(
            self._model(name, self.provider), self.target.settings, self.target.limiter, price
        )


class Targets:
    """A role's models, for use on one event loop."""

    def __init__(self, options: ModelOptions, fleet: Fleet | None) -> None:
        self._main = _ProviderClient(options, fleet)
        self._named = {
            name: _ProviderClient(endpoint, fleet) for name, endpoint in options.models.items()
        }
        self._clients = [self._main, *self._named.values()]
        self._fallbacks: list[Target] = []
        for fallback in options.fallbacks:
            if not (isinstance(fallback, str) and (target := self._find(fallback))):
                endpoint = Endpoint(model=fallback) if isinstance(fallback, str) else fallback
                self._clients.append(_ProviderClient(endpoint, fleet))
                target = self._clients[-1].target
            self._fallbacks.append(target)

    def _find(self, model: str) -> Target | None:
        return self._named[model].target if model in self._named else self._main.other(model)

    def for_question(self, model: str) -> list[Target]:
        """The model asked for, or else the role's own, and then the fallbacks.

        A question cannot name an address, a key or a provider that the role was not given.
        """
        if (first := self._find(model) if model else self._main.target) is None:
            known = suggest(model, self._named)
            raise ConfigError(f"This role has no model {model!r}. Add it under `models`. {known}")
        return [first, *(target for target in self._fallbacks if target is not first)]

    async def close(self) -> None:
        for client in self._clients:
            if client.provider:
                async with client.provider:  # leaving it closes its connections
                    pass
