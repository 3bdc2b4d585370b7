// The form that sends JSON or an image to a service.

const LONGEST_REPLY = 20_000;
const LARGEST_EXAMPLE = 2000;

let services = new Map();
// The request in flight. A later one cancels it.
let sending = null;

const chosen = () => services.get(byId("service").value);

function route({ title, name, pipeline }) {
  return pipeline ? `${encodeURIComponent(name)}/prediction` : `predict/${encodeURIComponent(title)}`;
}

function exampleValue({ type, shape }) {
  const dims = (shape ?? []).map((size) => (size < 0 ? 1 : size));
  const element = /string|bytes/i.test(type) ? "" : /bool/i.test(type) ? false : 0;
  if (dims.reduce((count, size) => count * size, 1) > LARGEST_EXAMPLE) return `nested lists of shape [${dims.join(", ")}]`;
  return dims.reduceRight((inner, size) => Array(size).fill(inner), element);
}

function example({ feeds, pipeline }) {
  if (!pipeline) return Object.fromEntries(feeds.map((feed) => [feed.alias, exampleValue(feed)]));
  if (!feeds.length) return { key: ["KEY"], value: ["VALUE"] };
  return { key: feeds.map((feed) => feed.alias), value: feeds.map((feed) => JSON.stringify(exampleValue(feed))) };
}

function choose() {
  const service = chosen();
  byId("route").textContent = service ? `POST /${route(service)}` : "";
  byId("body").value = service ? JSON.stringify(example(service)) : "";
  byId("drop").hidden = !(service?.pipeline || service?.feeds.some(({ type }) => /string|bytes/i.test(type)));
}

// A chosen service that is unloaded stays chosen, so that what was typed for it goes to no other.
function offer(all) {
  const [select, before] = [byId("service"), chosen()];
  const isOlder = ({ name, version }) => all.some((other) => other.name === name && other.version > version);
  const titled = all.map((each) => ({ ...each, title: isOlder(each) ? `${each.name}:${each.version}` : each.name }));
  services = new Map(titled.map((each) => [each.title, each]));
  if (before && !services.has(before.title)) services.set(before.title, before);
  show(select, [...services.keys()].map((title) => html("option", { value: title }, title)));
  byId("send").disabled = !services.size;
  if (!before) choose();
  else if (select.value !== before.title) select.value = before.title;
}

function tell(text, kind) {
  byId("outcome").textContent = text;
  byId("outcome").className = kind;
}

function parsed(text) {
  try {
    return JSON.parse(text) ?? {};
  } catch {
    return {};
  }
}

// A pipeline takes an image as base64, under the first key in the form.
async function imageBody({ pipeline }, file) {
  if (!pipeline) return file;
  const bytes = new Uint8Array(await file.arrayBuffer());
  const key = parsed(byId("body").value).key?.[0] ?? "KEY";
  const value = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  return JSON.stringify({ key: [key === "KEY" ? "image" : key], value: [value] });
}

// Sends the file, or without one the form's JSON.
async function send(file) {
  const [service, started] = [chosen(), performance.now()];
  if (!service) return;
  sending?.abort();
  const { signal } = (sending = new AbortController());
  byId("picture").hidden = byId("reply").hidden = true;
  show(byId("findings"), []);
  tell("Waiting…", "soft");
  try {
    const body = file ? await imageBody(service, file) : byId("body").value;
    const headers = { "Content-Type": body === file ? "application/octet-stream" : "application/json" };
    const response = await call(route(service), { method: "POST", body, headers, signal });
    const text = await response.text();
    const [reply, took] = [parsed(text), duration((performance.now() - started) / 1000)];
    if (!response.ok) return tell(`${response.status}: ${reply.error ?? text}`, "bad");
    if (service.pipeline && reply.err_no) return tell(`err_no ${reply.err_no}: ${reply.err_msg}`, "bad");
    const rest = text.length > LONGEST_REPLY ? `… (${number(text.length)} characters in all)` : "";
    Object.assign(byId("reply"), { textContent: text.slice(0, LONGEST_REPLY) + rest, hidden: false });
    const found = findings(reply);
    show(byId("findings"), found.map(({ words }) => html("li", {}, words)));
    const note = file ? await drawResult(file, found).catch(() => "; this browser cannot show that file") : "";
    if (!signal.aborted) tell(`Answered in ${took}${note ?? ""}`, "good");
  } catch (cause) {
    if (!signal.aborted) tell(`No answer came (${cause.message}); check the server's log`, "bad");
  }
}

byId("service").onchange = choose;
byId("try").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("file").onchange = ({ target }) => {
  if (target.files[0]) send(target.files[0]);
  target.value = "";
};
// Anywhere on the page, since a near miss would make the browser leave it for the file.
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") send(event.dataTransfer.files[0]);
  });
}
