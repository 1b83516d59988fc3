"""Real models behind the whole server."""

import asyncio
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import REAL_MODEL

STORY = [{"role": "user", "content": "Tell me a short story about a lighthouse keeper and her cat."}]


def text_of(reply):
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]["text"]


async def test_in_float32_greedy_text_and_logprobs_are_transformers_own(serve, hf_tokenizer, real_checkpoint):
    prompt = hf_tokenizer.apply_chat_template(STORY, add_generation_prompt=True, return_tensors="pt")
    [weights] = real_checkpoint.weight_files()
    oracle = AutoModelForCausalLM.from_pretrained(weights.parent, dtype=torch.float32)
    expected = oracle.generate(
        **prompt, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(expected.logits).log_softmax(1).topk(3).values

    server = await serve(model=REAL_MODEL, dtype="float32", chunk_tokens=19, speculate="off")
    [choice] = (await server.chat(STORY, max_tokens=24, temperature=0, logprobs=True, top_logprobs=3)).json["choices"]
    assert choice["message"]["content"] == hf_tokenizer.decode(expected.sequences[0, -24:])
    ours = [[other["logprob"] for other in entry["top_logprobs"]] for entry in choice["logprobs"]["content"]]
    torch.testing.assert_close(torch.tensor(ours), best, atol=1e-3, rtol=0)


async def test_a_prompt_one_token_short_of_the_window_is_answered_correctly(serve, vocabulary):
    server = await serve(model=REAL_MODEL, prefill_pool_tokens=1024, speculate="off")
    opening = vocabulary.encode("The secret word is giraffe.", add_special=False)
    ending = vocabulary.encode(" As I said at the start, the secret word is", add_special=False)
    filler = vocabulary.encode(" The sky is blue and the grass is green." * 200, add_special=False)
    prompt = opening + filler[: 1023 - len(opening) - len(ending)] + ending

    reply = await server.complete(prompt, temperature=0, max_tokens=10)
    assert text_of(reply) == " giraffe"
    assert reply.json["choices"][0]["finish_reason"] == "length"
    assert reply.json["usage"] == {
        "prompt_tokens": 1023,
        "completion_tokens": 1,
        "total_tokens": 1024,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }

    refused = await server.complete([*prompt, 5])
    assert (refused.status, refused.error["code"]) == (400, "context_length_exceeded")
    await server.settle()
    assert server.sql("SELECT DISTINCT request_id FROM page_events") == [(reply.request_id,)]


async def test_sampling_follows_its_settings_and_its_seed(serve, tiny_model):
    server = await serve(model=str(tiny_model))

    async def say(**options):
        return text_of(await server.complete(ignore_eos=True, max_tokens=100, **options))

    assert await say(seed=1) == await say(seed=1) != await say(seed=2)
    assert await say() != await say()
    greedy = await say(temperature=0)
    assert greedy == await say(top_k=1) == await say(top_p=1e-9) == await say(min_p=1) == await say(temperature=1e-30)
    await say(temperature=1e30, logprobs=20)  # would draw ids from the table's padding, which have no spelling


@pytest.mark.parametrize("model", ["tiny", pytest.param("real", marks=pytest.mark.long)])
async def test_after_200_concurrent_requests_with_a_third_cut_off_every_page_is_free_zero_and_accounted_for(
    serve, tiny_model, model
):
    name = str(tiny_model) if model == "tiny" else REAL_MODEL
    server = await serve(model=name, prefill_pool_tokens=256, decode_pool_tokens=512, chunk_tokens=48)
    keys, chance = [server.tenant(f"tenant {n}") for n in range(4)], random.Random(0)
    bodies = [
        {"prompt": chance.choices(range(1000, 40000), k=chance.randint(1, 100)), "max_tokens": chance.randint(30, 120)}
        | {"seed": n, "ignore_eos": True}
        for n in range(200)
    ]
    progress = asyncio.Semaphore(0)

    async def finish(n):
        reply = await server.complete(key=keys[n % 4], **bodies[n])
        progress.release()
        return reply

    async def cut_off(n, lines):
        async def read():
            async with server.open(
                "POST", "/v1/completions", key=keys[n % 4], json=bodies[n] | {"stream": True}
            ) as response:
                for _ in range(lines):
                    await response.content.readline()
                response.close()

        reading = asyncio.create_task(read())
        if n % 2:  # wherever it has got to when some other request ends
            await progress.acquire()
            reading.cancel()
        await asyncio.wait([reading])

    replies = await asyncio.gather(*(finish(n) if n % 3 else cut_off(n, chance.randrange(30)) for n in range(200)))
    await server.settle()

    assert [reply.text for reply in replies if reply and reply.status != 200] == []
    assert [r.json["usage"]["completion_tokens"] for r in replies if r] == [
        b["max_tokens"] for n, b in enumerate(bodies) if n % 3
    ]
    for executor in server.runtime.executors.values():
        assert not executor.memories[0].kv.view(torch.uint8).any()
    lives = server.sql("""
        SELECT DISTINCT sum(kind = 'allocate'), sum(kind = 'release'), sum(kind = 'scrub'), count(DISTINCT request_id),
               max(seq) = max(CASE WHEN kind = 'scrub' THEN seq END)
        FROM page_events GROUP BY worker, page, generation""")
    assert lives == [(1, 1, 1, 1, True)]
    assert server.sql("SELECT count(*) FROM audit_outcomes WHERE outcome = 'cancelled'")[0][0] > 30

    preempted = {request for (request,) in server.sql("SELECT request_id FROM page_events WHERE attempt > 0")}
    again = [n for n, reply in enumerate(replies) if reply and reply.request_id in preempted][:5]
    assert again
    assert [text_of(await server.complete(**bodies[n])) for n in again] == [text_of(replies[n]) for n in again]
