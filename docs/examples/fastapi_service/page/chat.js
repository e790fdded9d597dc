// The page's whole state is on the server. The address names the thread, so a reload loses nothing.
const $ = (selector) => document.querySelector(selector);
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const json = { "Content-Type": "application/json" };
const stored = "outlive:stored:"; // what follows it in an id is the id in the history
let thread, messages, interrupts, connection, isBusy;

// Strings become text nodes, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}
const button = (label, onclick) => element("button", { onclick }, label);

function draw(status = "") {
  const isIdle = !isBusy && !interrupts.length;
  let asked;
  const articles = messages.filter(({ role }) => role !== "tool").map((message, n, all) => {
    const question = (asked = message.role === "user" ? message : asked);
    // Only a message that is in the thread's history can be forked at.
    const canFork = isIdle && question && question.id.startsWith(stored);
    const endsTurn = message.role === "assistant" && all[n + 1]?.role !== "assistant";
    return element("article", { className: message.role },
      message.content && element("p", {}, message.content),
      ...(message.toolCalls ?? []).map(({ function: f }) => element("code", {}, `${f.name} ${f.arguments}`)),
      canFork && message === question && button("Edit", () => redo(question, prompt("Edit", question.content))),
      canFork && endsTurn && button("Regenerate", () => redo(question, question.content)));
  });
  $("#messages").replaceChildren(...articles);
  $("#approval").replaceChildren(...interrupts.slice(0, 1).flatMap(({ id, message, metadata }) => [
    element("span", {}, metadata ? `Refund ${metadata.args.cents} cents for order ${metadata.args.order_id}?` : message),
    button("Approve", () => run({ resume: [{ interruptId: id, status: "resolved", payload: { approved: true } }] })),
    button("Reject", () => run({ resume: [{ interruptId: id, status: "cancelled" }] })),
  ]));
  $("#status").textContent = status;
  $("form button").disabled = !isIdle;
}

function apply(event) {
  const reply = (id) => messages.find((m) => m.id === id) ?? messages[messages.push({ id, role: "assistant" }) - 1];
  const call = () => messages.flatMap((m) => m.toolCalls ?? []).find(({ id }) => id === event.toolCallId);
  switch (event.type) {
    case "MESSAGES_SNAPSHOT": // also how half a reply is taken back
      messages = event.messages;
      listThreads();
      break;
    case "TEXT_MESSAGE_CONTENT":
      reply(event.messageId).content = (reply(event.messageId).content ?? "") + event.delta;
      break;
    case "TOOL_CALL_START":
      if (call()) break;
      (reply(event.parentMessageId).toolCalls ??= []).push(
        { id: event.toolCallId, function: { name: event.toolCallName, arguments: "" } });
      break;
    case "TOOL_CALL_ARGS":
      call().function.arguments += event.delta;
      break;
    case "CUSTOM":
      return draw("Waiting for our staff. You can close this page.");
    case "RUN_FINISHED":
    case "RUN_ERROR":
      isBusy = event.code === "unavailable";
      interrupts = event.outcome?.interrupts ?? [];
      return draw(event.message);
  }
  draw();
}

// Without a message or an answer, this only reads the thread. Sending it again is always safe.
async function run(input = {}) {
  connection?.abort();
  const { signal } = (connection = new AbortController());
  const body = JSON.stringify({ threadId: thread, runId: newId(), messages: [], ...input });
  const headers = { ...json };
  [isBusy, interrupts] = [true, []];
  draw();
  while (!signal.aborted) {
    try {
      const response = await fetch("agent/", { method: "POST", headers, body, signal });
      if (response.status >= 400 && response.status < 500) {
        const { detail } = await response.json();
        isBusy = false;
        return draw(detail);
      }
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
        const events = (rest + chunk.value).split("\n\n");
        rest = events.pop();
        for (const [, id, data] of events.map((e) => /^id: (.*)\ndata: (.*)/.exec(e)).filter(Boolean)) {
          headers["Last-Event-ID"] = id;
          apply(JSON.parse(data));
        }
      }
      if (!isBusy) return;
    } catch {
      if (!signal.aborted) draw("Reconnecting…");
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
}

const send = (content) => run({ messages: [{ id: newId(), role: "user", content }] });

// A fork keeps the messages before this one. The old thread stays in the list.
async function redo(message, text) {
  if (!text?.trim()) return;
  const body = JSON.stringify({ thread: await storedName(), at: message.id.slice(stored.length) });
  const response = await fetch("forks", { method: "POST", headers: json, body });
  const fork = await response.json();
  if (!response.ok) return draw(fork.detail);
  history.pushState(null, "", `#${encodeURIComponent((thread = fork.id))}`);
  send(text);
}

// The endpoint stores a new thread under a prefix that is the user's.
const isCurrent = ({ id }) => id === thread || id.endsWith(`:${thread}`);
const storedName = async () => (await listThreads()).find(isCurrent)?.id ?? thread;

async function listThreads() {
  const threads = await (await fetch("threads")).json();
  $("#threads").replaceChildren(...threads.map((one) =>
    element("a", { href: `#${encodeURIComponent(one.id)}`, ariaCurrent: isCurrent(one) }, one.preview || "…")));
  return threads;
}

function open() {
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  [thread, messages] = [decodeURIComponent(location.hash.slice(1)), []];
  run();
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  send($("input").value);
  $("input").value = "";
};
onhashchange = open;
open();
