"""What the server sends to the editor's extension."""

import asyncio

import aiohttp

from quickdit.tests.support.workflows import demo, node, through


def last_state(comfyui, graph):
    """Each node's entry, by its id, at the job's end."""

    async def follow():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{comfyui.url}/ws?clientId=editor") as events,
        ):
            await events.receive()
            comfyui.request("/quickdit/listen?clientId=editor", {})
            job = comfyui.request("/prompt", {"prompt": graph, "client_id": "editor"})["prompt_id"]
            async for message in events:
                assert message.type == aiohttp.WSMsgType.TEXT  # ComfyUI's own node text would be shown as well
                kind, data = message.json()["type"], message.json()["data"]
                if kind == "quickdit.messages" and data["job"] == job:
                    state = {entry["id"]: entry for entry in data["nodes"]}
                elif kind == "execution_success" and data["prompt_id"] == job:
                    return state
                assert kind != "execution_error", data

    return asyncio.run(asyncio.wait_for(follow(), 600))


def test_a_samplers_warning_goes_to_its_own_model_though_another_is_nearer(comfyui):
    graph = demo("a red cross", side=32, steps=1)
    graph |= {"first": graph["sampler"], "second model": node("QuickDiTDemo", precision="exact", attention="auto")}
    second = {"model": ["second model", 0], "latent_image": ["first", 0]}
    graph["sampler"] = node("KSampler", **graph["sampler"]["inputs"] | second)
    for _ in range(3):
        graph = through(graph, "ModelSamplingAuraFlow", shift=2.0)
    state = last_state(comfyui, graph)
    assert (state["first"]["shownOn"], state["sampler"]["shownOn"]) == ("model", "second model")


def test_a_node_that_left_the_cache_keeps_its_text_while_nothing_needs_it(comfyui):
    graph = demo("a red dragon", steps=1)
    said = last_state(comfyui, graph)["positive"]["messages"]
    assert "dragon" in said[0]["text"]
    last_state(comfyui, graph | {"evict": node("StandInEvictResult", node_id="positive")})
    assert last_state(comfyui, graph)["positive"]["messages"] == said
