from covey.runtime import Agent
from tests.gateway.visitors import bearer, refusal, visiting


async def test_principals_reach_only_their_own_actors(start_fleet):
    notes = Agent("notes", actor=list[str])

    @notes.handler
    async def add(text: str, ctx) -> list[str]:
        ctx.actor.append(text)
        return ctx.actor

    async def keys(name):
        page = (await http.get("/v1/actors/notes", headers=bearer(name))).json()
        return [actor["key"] for actor in page["actors"]]

    async with start_fleet(notes) as fleet, visiting(fleet) as http:
        for name, key in [("ada", "a/b"), ("bob", "a/b"), ("bob", "~ada~a/b")]:
            options = {"json": name, "params": {"key": key}, "headers": bearer(name)}
            assert (await http.post("/v1/call/notes/add", **options)).json() == [name]
        task = {"role": "notes", "method": "add", "payload": "later", "key": "a/b"}
        id = (await http.post("/v1/tasks", json=task)).json()["id"]
        assert (await http.get(f"/v1/tasks/{id}/result")).json() == ["ada", "later"]
        assert await keys("ada") == ["a/b"]
        assert sorted(await keys("operator")) == ["~ada~a/b", "~bob~a/b", "~bob~~ada~a/b"]
        path = "/v1/actors/notes/a%2Fb"
        assert refusal(await http.get(path, headers=bearer("guest"))) == (403, "Forbidden")
        assert (await http.delete(path, headers=bearer("bob"))).json() == {"deleted": True}
        assert refusal(await http.get(path, headers=bearer("bob"))) == (404, "UnknownActor")
        assert (await http.get(path)).json()["state"] == ["ada", "later"]
