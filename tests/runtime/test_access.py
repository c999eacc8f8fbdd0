"""Each way of being let in, against a real server that demands it."""

import base64
import json
import secrets
from typing import NamedTuple

import nkeys
import psutil
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from rich.pretty import pretty_repr

from covey.protocol import BusError, ConfigError
from covey.runtime import Access, Agent, connect, launch
from covey.runtime.launcher.server import private_server
from covey.runtime.testing import FleetStarter
from tests.support import eventually, probes

SECRET = "s3cret,p@ss/word:%"
echo = Agent("echo")


@echo.handler
async def say(text):
    return text


class Lock(NamedTuple):
    settings: dict  # the server's
    key: dict  # fields of an Access that is let in
    wrong: dict  # and of one that is not
    remedy: str


def key_pair(prefix):
    return nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), prefix))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    head = {"typ": "JWT", "alg": "ed25519-nkey"}
    ends = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    body = {**ends, "iat": 1, "nats": {"version": 2, **claims}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in (head, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def saved(path, text):
    path.write_text(text, newline="\r\n")
    return str(path)


def by_token(folder):
    settings = {"authorization": {"token": SECRET}}
    return Lock(settings, {"token": SECRET}, {"token": SECRET + "x"}, "COVEY_TOKEN")


def by_password(folder):
    key = {"user": "ops", "password": SECRET}
    return Lock({"authorization": key}, key, key | {"password": SECRET + "x"}, "COVEY_PASSWORD")


def by_nkey(folder):
    user, stranger = key_pair(nkeys.PREFIX_BYTE_USER), key_pair(nkeys.PREFIX_BYTE_USER)
    return Lock(
        {"authorization": {"users": [{"nkey": user.public_key.decode()}]}},
        {"nkey_file": saved(folder / "a.nk", f"{user.seed.decode()}\n{user.public_key.decode()}")},
        {"nkey_file": saved(folder / "b.nk", stranger.seed.decode())},
        "COVEY_NKEY_FILE",
    )


def by_creds(folder):
    operator = key_pair(nkeys.PREFIX_BYTE_OPERATOR)
    system, account, unknown = (key_pair(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(3))
    plain = dict.fromkeys(["subs", "data", "payload", "conn"], -1)
    storing = plain | dict.fromkeys(["mem_storage", "disk_storage", "streams", "consumer"], -1)

    def creds(name, issuer):
        user = key_pair(nkeys.PREFIX_BYTE_USER)
        text = (
            f"-----BEGIN NATS USER JWT-----\n{jwt(issuer, user, type='user', **plain)}\n"
            "------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n"
            "------END USER NKEY SEED------\n"
        )
        return {"creds_file": saved(folder / name, text)}

    settings = {
        "authorization": {},
        "operator": jwt(operator, operator, type="operator"),
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": {
            pair.public_key.decode(): jwt(operator, pair, type="account", limits=limits)
            for pair, limits in ((system, plain), (account, storing))
        },
    }
    return Lock(settings, creds("a.creds", account), creds("b.creds", unknown), "COVEY_CREDS_FILE")


def by_certificate(folder):
    def pem(name, blob):
        return saved(folder / name, blob.bytes().decode())

    authority = trustme.CA()
    ours, theirs = authority.issue_cert("agent.test"), authority.issue_cert("127.0.0.1")
    key = {
        "tls_ca": pem("ca.pem", authority.cert_pem),
        "tls_cert": pem("cert.pem", ours.cert_chain_pems[0]),
        "tls_key": pem("key.pem", ours.private_key_pem),
    }
    both = pem("server.pem", theirs.private_key_and_cert_chain_pem)
    tls = {"cert_file": both, "key_file": both, "ca_file": key["tls_ca"], "verify": True}
    wrong = key | {"tls_ca": pem("other.pem", trustme.CA().cert_pem)}
    return Lock({"authorization": {}, "tls": tls}, key, wrong, "COVEY_TLS_CA")


def locked(folder, lock):
    return private_server(folder, sync=False, settings=lock.settings)


@pytest.mark.parametrize("make", [by_token, by_password, by_nkey, by_creds, by_certificate])
async def test_the_right_key_lets_a_fleet_in_and_back_in_and_the_wrong_one_is_named(tmp_path, make):
    lock = make(tmp_path)
    async with locked(tmp_path, lock) as server:
        url = server.access.url
        with pytest.raises(BusError, match=lock.remedy) as refused:
            await connect(Access(url=url, **lock.wrong)).__aenter__()
        assert SECRET not in str(refused.value)
        async with FleetStarter(Access(url=url, **lock.key))(echo) as fleet:
            assert await fleet.call("echo", "say", "in") == "in"
            await server.stop()
            await server.restart()
            assert await fleet.call("echo", "say", "back") == "back"


async def test_secrets_from_the_environment_reach_agents_but_no_argv_or_log(tmp_path, monkeypatch):
    tls, password = by_certificate(tmp_path), by_password(tmp_path)
    lock = password._replace(settings=tls.settings | password.settings)
    for name, value in (tls.key | password.key).items():
        monkeypatch.setenv(f"COVEY_{name.upper()}", value)
    said = []
    async with locked(tmp_path, lock) as server:
        url = server.access.url.replace("nats:", "tls:")
        async with launch(probes(), url=url, say=lambda *line: said.append(line)) as fleet:
            large = "x" * 3_000_000
            assert await fleet.call("probe", "echo", large) == large
            agent = psutil.Process(fleet.members()[0].pid)
            assert SECRET not in str([agent.cmdline(), psutil.Process(server.child.pid).cmdline()])
            await server.stop()
            lock.settings["authorization"] = {"user": "ops", "password": "changed"}
            await server.restart()
            await eventually(lambda: "does not let this process back in" in str(said))
            await server.stop()
            lock.settings.update(password.settings)
            await server.restart()
            assert await fleet.call("probe", "echo", 1) == 1
    assert SECRET not in str(said)


async def test_a_plain_server_is_refused_when_tls_was_asked_for(covey_server):
    with pytest.raises(BusError, match="Turn TLS on"):
        await connect(covey_server.secret_url.replace("nats:", "tls:")).__aenter__()


@pytest.mark.parametrize("field", ["nkey_file", "creds_file", "tls_ca", "tls_cert", "tls_key"])
@pytest.mark.parametrize("exists", [True, False])
def test_an_unusable_file_names_its_variable_and_not_its_value(tmp_path, field, exists):
    path = saved(tmp_path / "hush", "hush") if exists else "hush"
    with pytest.raises(ConfigError, match=f"COVEY_{field.upper()}") as refused:
        Access(url="127.0.0.1", **{field: path}).options()
    assert "hush" not in str(refused.value)


def test_a_credentials_file_is_read_again_once_it_is_replaced(tmp_path):
    path = by_creds(tmp_path).key["creds_file"]
    read = Access(url="127.0.0.1", creds_file=path).options()["user_jwt_cb"]
    first = read()
    (tmp_path / "a.creds").unlink()
    assert read() == first
    (tmp_path / "b.creds").rename(path)
    assert read() != first


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_secret_survives_a_url_and_holds_for_every_server(user, secret):
    for key in ({"token": secret}, {"user": user, "password": secret}):
        access = Access(url="nats://a:1, TLS://b/ ,c", **key)
        assert Access(url=access.secret_url) == access
        assert repr(access) == "nats://a:1,tls://b,nats://c"


@pytest.mark.parametrize(
    "url", ["nats://u:hu/sh@a", "nats://u:hush,sh@a", "nats://hush,sh@a", "http://hush@a", " , "]
)
def test_a_malformed_url_is_refused_without_repeating_it(url):
    with pytest.raises(ConfigError, match="must read") as refused:
        Access(url=url)
    assert "hu" not in str(refused.value)


def test_a_pretty_printer_shows_no_secret():
    assert "hush" not in pretty_repr(Access(url="nats://u:hu@hush@a", token="hush"))


async def test_several_copies_are_refused_on_a_single_server(covey_server, monkeypatch):
    monkeypatch.setenv("COVEY_STREAM_REPLICAS", "3")
    with pytest.raises(ConfigError, match="single server"):
        await connect(covey_server.secret_url).__aenter__()


async def test_two_fleets_on_one_server_share_nothing_whatever_their_names(start_fleet):
    name, other = f"a{secrets.token_hex(4)}", Agent("other")
    other.handler(say)
    async with start_fleet(echo, name=name) as one, start_fleet(other, name=f"{name}_b") as two:
        ours, theirs = await one.store("b_notes"), await two.store("notes")
        await ours.put("key", b"ours")
        assert await theirs.get("key") is None
        await theirs.put("key", b"theirs")
        assert (await ours.get("key")).value == b"ours"
        assert (list(one.view.roles), list(two.view.roles)) == (["echo"], ["other"])
