"""Many unmodified SDK clients that ask questions about documents."""

import asyncio
from contextlib import AsyncExitStack

import anthropic
import openai
from google import genai

from .documents import answers, request_for


async def _asker(stack, api, url, headers, stream):
    """One client. Its function returns the text of an answer."""
    if api.kind == "gemini":
        options = {"base_url": url, "headers": headers}
        client = await stack.enter_async_context(
            genai.Client(api_key="key", http_options=options).aio
        )

        async def ask(document, question):
            config = {"system_instruction": document}
            answer = await client.models.generate_content(
                model=api.model, contents=question, config=config
            )
            return answer.text

    elif api.kind == "anthropic":
        client = anthropic.AsyncAnthropic(api_key="key", base_url=url, default_headers=headers)
        await stack.enter_async_context(client)

        async def ask(document, question):
            body = request_for(api, document, question)[1]
            if not stream:
                return (await client.messages.create(**body)).content[0].text
            async with client.messages.stream(**body) as events:
                return await events.get_final_text()

    else:
        client = openai.AsyncOpenAI(api_key="key", base_url=f"{url}/v1", default_headers=headers)
        await stack.enter_async_context(client)

        async def ask(document, question):
            body = request_for(api, document, question)[1]
            if not stream:
                return (await client.chat.completions.create(**body)).choices[0].message.content
            chunks = await client.chat.completions.create(**body, stream=True)
            return "".join([each.choices[0].delta.content or "" async for each in chunks])

    return ask


async def ask_all(api, url, work, *, clients=64, headers=None, stream=False):
    """Each client takes the next question when it has an answer. Returns the seconds taken."""
    pending, clock = iter(work), asyncio.get_running_loop().time

    async def keep_asking(ask):
        for document, question in pending:
            assert answers(await ask(document, question), question)

    async with AsyncExitStack() as stack:
        askers = [await _asker(stack, api, url, headers or {}, stream) for _ in range(clients)]
        began = clock()
        await asyncio.gather(*map(keep_asking, askers))
        return clock() - began
