// Reads one request a line, sends it with the openai package, and prints what the caller saw.
import { createInterface } from "node:readline";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const options = { apiKey: "none", maxRetries: 0 };
const sdk = new OpenAI({ baseURL: process.argv[2], ...options });
const typedSdk = new OpenAI({ baseURL: `${process.argv[2]}/v1`, ...options });
const City = z.object({ city: z.enum(["Rome", "Paris"]), nickname: z.string().max(9).nullable() });
const TYPED = {
  format: { response_format: zodResponseFormat(City, "city") },
  tool: { tools: [zodFunction({ name: "visit", parameters: City })] },
};

async function ask({ url, body, stream, zod }) {
  const content = [];
  let response;
  try {
    const sent = zod
      ? typedSdk.chat.completions.parse({ ...body, ...TYPED[zod] })
      : sdk.post(url, { body, stream });
    const got = await sent.withResponse();
    response = got.response;
    if (stream) for await (const event of got.data) content.push(event);
    else content.push(got.data);
  } catch (error) {
    if (!(error instanceof OpenAI.APIError) || error instanceof OpenAI.APIConnectionError) throw error;
    response ??= error;
    content.push({ raised: error.error });
  }
  return { status: response.status, content, headers: Object.fromEntries(response.headers) };
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await ask(JSON.parse(line))));
}
