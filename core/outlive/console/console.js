// Keeps the page current, and keeps what a person has typed. Every page works without it.

const SETTLING = 800; // ms for which a button that has moved takes no click
const MOURNING = 30_000; // ms for which a card that is gone keeps its place
const POSTED = "outlive-posted"; // where the names of the last post's drafts are kept
const main = document.querySelector("main");
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const fields = (within) => all("input:not([type=hidden]), textarea, select", within);

function untouched(field) {
  if (field.type === "checkbox") return field.defaultChecked;
  if (field.tagName !== "SELECT") return field.defaultValue;
  return ([...field.options].find((option) => option.defaultSelected) ?? field.options[0]).value;
}

const isChanged = (field) =>
  (field.type === "checkbox" ? field.checked : field.value) !== untouched(field);
const hasInput = (node) => node instanceof Element && fields(node).some(isChanged);

// Drafts. Deciding on one card loads the page anew, which must not empty the others. A tick
// confirms something, so it is never put back.

const draftOf = (field) =>
  field.form?.method === "post" && field.id && field.type !== "checkbox"
    ? `outlive ${new URL(field.form.action).searchParams.get("tenant")} ${field.id}`
    : null;

function keep(field, value) {
  try {
    if (value === null) sessionStorage.removeItem(draftOf(field));
    else sessionStorage.setItem(draftOf(field), value);
  } catch {} // storage may be full or forbidden
}

function restore(field) {
  try {
    field.value = sessionStorage.getItem(draftOf(field)) ?? field.value;
  } catch {}
}

function markChanges(form) {
  const given = all("[data-was]", form);
  const differs = (field) => field.value !== field.dataset.was;
  for (const field of given) field.parentNode.querySelector(".was").hidden = !differs(field);
  for (const words of all("button .was", form)) words.hidden = !given.some(differs);
}

document.addEventListener("input", ({ target }) => {
  if (draftOf(target)) keep(target, isChanged(target) ? target.value : null);
  for (const box of target.dataset.all ? all(`[name=${target.dataset.all}]`, target.form) : []) {
    box.checked = target.checked;
  }
  if (target.form) markChanges(target.form);
});

document.addEventListener("submit", ({ target }) => {
  const decided = target.closest("article") ?? target;
  try {
    sessionStorage.setItem(POSTED, JSON.stringify(fields(decided).map(draftOf).filter(Boolean)));
  } catch {}
});

// Only once the console has answered: the post may have met a sign-in page, or no network.
function dropPosted() {
  const isAnswer = performance.getEntriesByType("navigation")[0]?.type !== "back_forward";
  try {
    const posted = JSON.parse(sessionStorage.getItem(POSTED)) ?? [];
    sessionStorage.removeItem(POSTED);
    if (!isAnswer || !main.querySelector(".banner")) return;
    for (const draft of posted) sessionStorage.removeItem(draft);
  } catch {}
}

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.querySelector(".search [name=q]").focus();
  }
  const menu = event.key === "Escape" && event.target.closest(".menu[open]");
  if (menu) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});

// Refreshing. Nodes are changed in place, so focus, selection and open folds stay.

// Such a form goes on saying what its person has seen, and is refused if that is stale.
const isInUse = (node) =>
  node.tagName === "FORM" && (hasInput(node) || node.closest(".confirm[open]") !== null);

function update(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (isInUse(old)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const identity = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;
  const unmatched = new Map();
  for (const node of old.childNodes) {
    if (!unmatched.has(identity(node))) unmatched.set(identity(node), []);
    unmatched.get(identity(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [unmatched.get(identity(node))?.shift(), node]);
  for (const node of [...unmatched.values()].flat()) retire(node);
  let next = old.firstChild;
  for (const [known, node] of pairs) {
    if (known) update(known, node);
    // Moving an element would take the focus from it, so those before it give way.
    const lies = known instanceof Element && next?.compareDocumentPosition(known);
    if (known === next || lies & Node.DOCUMENT_POSITION_FOLLOWING) next = known.nextSibling;
    else old.insertBefore(known ?? node, next);
  }
}

// A card that is gone leaves a gap, or the next one's button would come under the pointer.
function retire(node) {
  const isCard = node.dataset?.about !== undefined;
  if (isCard && !node.dataset.gone) markGone(node);
  if (!isCard && node.querySelector?.("[data-about]")) {
    for (const card of all("[data-about]", node)) retire(card);
    if (node.querySelector("[data-about]")) return;
  }
  if (!hasInput(node) && !(isCard && Date.now() - node.dataset.gone < MOURNING)) node.remove();
}

function markGone(card) {
  const note = document.createElement("p");
  const link = Object.assign(document.createElement("a"), { href: card.dataset.about });
  link.append("See what happened");
  note.append("This is no longer open. ", link);
  note.className = "gone";
  note.role = "status";
  card.dataset.gone = Date.now();
  card.append(note);
  // With something typed, the button stays, and its answer says who was first.
  if (!hasInput(card)) for (const control of all("footer", card)) control.inert = true;
}

function places() {
  const buttons = all("form[method=post] button, [name=run]", main);
  return new Map(buttons.map((button) => [button, button.getBoundingClientRect().top]));
}

function show(fresh) {
  const before = places();
  document.title = fresh.title;
  document.body.dataset.refresh = fresh.body.dataset.refresh;
  for (const id of ["pages", "main"]) {
    updateChildren(document.getElementById(id), fresh.getElementById(id));
  }
  const hasMoved = ([button, top]) => !(Math.abs(before.get(button) - top) < 8);
  const moved = [...places()].filter(hasMoved).map(([button]) => button);
  for (const button of moved) button.classList.add("settling");
  setTimeout(() => moved.forEach((button) => button.classList.remove("settling")), SETTLING);
}

const live = document.querySelector(".live");
const isPaused = () => live.ariaPressed === "false";
let shownAt = new Date();

async function refresh() {
  if (!document.hidden && !isPaused()) {
    try {
      const signal = AbortSignal.timeout(20_000);
      const reply = await fetch(location.href, { redirect: "error", signal });
      if (!reply.ok) throw new Error(reply.statusText);
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      show(fresh);
      shownAt = new Date();
      document.querySelector(".outdated").hidden = true;
    } catch {
      const warning = document.querySelector(".outdated");
      const at = shownAt.toISOString().slice(11, 19);
      warning.textContent = `This page cannot be refreshed. It shows how things were at ${at} UTC.`;
      warning.hidden = false;
    }
  }
  setTimeout(refresh, document.body.dataset.refresh * 1000);
}

dropPosted();
for (const field of fields(main).filter(draftOf)) restore(field);
for (const form of all("form", main)) markChanges(form);
if (live) {
  live.addEventListener("click", () => (live.ariaPressed = String(isPaused())));
  setTimeout(refresh, document.body.dataset.refresh * 1000);
}
