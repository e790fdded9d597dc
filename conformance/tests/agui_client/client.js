// AG-UI's own client, at the orders of test_agui_client.py: a line of JSON in, lines of JSON out.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const tabs = {};
const tell = (value) => process.stdout.write(JSON.stringify(value) + "\n");
let warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

// The response, broken off after `count` events, of which the last one's id is noted.
async function cut(response, count, tab) {
  const events = (await response.text()).split("\n\n").slice(0, count);
  tab.lastId = events.at(-1).match(/^id: (.*)$/m)[1];
  return new Response(events.join("\n\n") + "\n\n", response);
}

for await (const line of createInterface({ input: process.stdin })) {
  const { name, threadId, say, id = crypto.randomUUID(), cutAfter, goOn, ...parameters } = JSON.parse(line);
  const tab = (tabs[name] ??= { agent: new HttpAgent({ url: process.argv[2], threadId }) });
  const { agent } = tab;
  agent.headers = { "X-User": "ann", ...(goOn && { "Last-Event-ID": tab.lastId }) };
  agent.fetch = async (...request) => {
    const response = await fetch(...request);
    return cutAfter ? cut(response, cutAfter, tab) : response;
  };
  if (say) agent.addMessage({ id, role: "user", content: say });
  const events = [];
  let error = null;
  warnings = [];
  await agent
    .runAgent(parameters, {
      onEvent: ({ event }) => void events.push(event),
      onMessagesChanged: ({ messages }) => void tell({ messages }),
    })
    .catch((thrown) => (error = thrown.message));
  const { messages, pendingInterrupts: interrupts } = agent;
  tell({ done: true, messages, interrupts, events, error, warnings });
}
